"""The lanes, and the steps that move them on."""

from collections import deque
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import groupby

import mlx.core as mx
import numpy as np

from twinkv_common.engine import Masks, Row, Sample
from twinkv_common.model.sizing import Limits
from twinkv_common.model.spec import ModelSpec

from .cache.sequence import KvBuffer
from .cache.state import FrozenState, StackedStates, arrays_of
from .device import enqueue
from .layers.mixer import RowGroup, Segment, states_after
from .model import Model
from .sampling import Sampler
from .step import Step, sample_count, token_count


@dataclass
class Lane:
    kv: KvBuffer
    state: FrozenState
    sampler: Sampler


class Stepper:
    """Its methods are those of the `Engine` protocol. Only the device thread uses it.

    A launched step changes nothing that counts. A lane moves on only in `sample`, or in `commit`
    if its row has a draft.

    Lanes that step together leave their recurrent state in one stack, which their next step reads
    as it is. A lane takes a copy of its own row when it sits a step out or is checkpointed.
    """

    def __init__(self, model: Model, spec: ModelSpec, limits: Limits) -> None:
        self._model = model
        self._spec = spec
        self._limits = limits
        self.lanes: dict[int, Lane] = {}
        self._unread: deque[Step] = deque()
        self._last_step: Step | None = None
        # What the last step would leave in each lane: plain rows first, then those with a draft.
        self._next_states: dict[int, FrozenState] = {}
        self._drafted: dict[int, Segment] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._unread)

    def forget(self, kv: KvBuffer) -> None:
        """Let go of a sequence that has been released, so that its memory is freed."""
        self.lanes = {index: lane for index, lane in self.lanes.items() if lane.kv is not kv}

    def checkpoint(self, lane: int) -> FrozenState:
        self._unstack([self.lanes[lane]])
        return self.lanes[lane].state

    def launch(self, rows: Sequence[Row]) -> None:
        # In a fixed order, rows of one shape are neighbours and find their stack as they left it.
        rows = sorted(rows, key=lambda row: (_shape(row), row.lane))
        stepping = {row.lane for row in rows}
        self._unstack([lane for index, lane in self.lanes.items() if index not in stepping])
        drafts = self._drafts_of(rows)
        # The graph is built in a call of its own, whose locals would keep activations alive.
        logits, outputs = self._build_step(rows, self._input_tokens(rows, drafts))
        self._last_step = Step(rows, logits, outputs, drafts)
        self._unread.append(self._last_step)

    def sample(self, masks: Masks, dropped: Set[int]) -> None:
        step = self._last_step
        assert step
        step.sample({row.lane: self.lanes[row.lane].sampler for row in step.rows}, masks, dropped)
        for row in step.rows:
            if not row.drafted and row.lane not in dropped:
                self._advance(row.lane, self._next_states[row.lane], sampled=sample_count(row))
        self._next_states = {}

    def result(self) -> dict[int, list[Sample]]:
        step = self._unread.popleft()
        return step.result(next_step=self._unread[0] if self._unread else None)

    def commit(self, kept: Mapping[int, int]) -> None:
        # The segments go before the work is queued, as they hold the state after a whole draft.
        states = states_after(
            {lane: self._drafted.pop(lane) for lane in kept},
            {lane: count for lane, count in kept.items() if count},
        )
        for lane, state in states.items():
            self._advance(lane, state, sampled=kept[lane])
        enqueue(arrays_of(list(states.values())))

    def draft(self, pending: Mapping[int, int]) -> dict[int, list[int]]:
        drafts = self._draft_from_head(pending, dict.fromkeys(pending, self._limits.head_draft))
        mx.eval(drafts)
        return {lane: np.array(draft).tolist() for lane, draft in drafts.items()}

    def _drafts_of(self, rows: Sequence[Row]) -> dict[int, mx.array]:
        """The drafted tokens of each lane that has any. The head's are yet to be computed."""
        drafts = {}
        pending = {}
        depths = {}
        for row in rows:
            if row.drafts_on_device:
                pending[row.lane] = row.tokens[0]
                depths[row.lane] = row.drafted
            elif row.drafted:
                drafts[row.lane] = mx.array(list(row.tokens[1:]))
        if pending:
            drafts |= self._draft_from_head(pending, depths)
        return drafts

    def _draft_from_head(
        self, pending: Mapping[int, int], depths: Mapping[int, int]
    ) -> dict[int, mx.array]:
        lanes = sorted(pending, key=lambda lane: -depths[lane])
        drafts = self._model.draft(
            mx.array([pending[lane] for lane in lanes]),
            self._segments([Row(lane, [pending[lane]], sample=True) for lane in lanes]),
            [depths[lane] for lane in lanes],
        )
        return dict(zip(lanes, drafts, strict=True))

    def _build_step(
        self, rows: Sequence[Row], tokens: mx.array
    ) -> tuple[mx.array | None, list[mx.array]]:
        """The logits that the rows will sample from, and what else the step must compute."""
        segments = self._segments(rows)
        hidden = self._model.forward(tokens, segments)
        by_lane = {row.lane: segment for row, segment in zip(rows, segments, strict=True)}
        self._drafted = {row.lane: by_lane[row.lane] for row in rows if row.drafted}
        plain = {row.lane: token_count(row) for row in rows if not row.drafted}
        self._next_states = states_after(by_lane, plain)
        outputs = arrays_of(list(self._next_states.values()))
        sampled: list[int] = []
        for row, segment in zip(rows, segments, strict=True):
            sampled += range(segment.tokens.stop - sample_count(row), segment.tokens.stop)
        # Logits depend on all of the KV but an MTP head's. Without logits, MLX skips the rest of
        # the last layer.
        if self._spec.loaded_head or not sampled:
            for segment in segments:
                outputs += segment.kv.last_writes()
        if not sampled:
            return None, outputs
        if len(sampled) < len(hidden):
            hidden = hidden[mx.array(sampled)]
        return self._model.logits(hidden), outputs

    def _input_tokens(self, rows: Sequence[Row], drafts: Mapping[int, mx.array]) -> mx.array:
        if rows[0].chained:
            assert self._last_step
            return self._last_step.chained_tokens(rows)
        if not any(row.drafts_on_device for row in rows):
            return mx.array([token for row in rows for token in row.tokens])
        parts = []
        for row in rows:
            if row.drafted:
                parts += [mx.array([row.tokens[0]]), drafts[row.lane]]
            else:
                parts.append(mx.array(list(row.tokens)))
        return mx.concatenate(parts)

    def _segments(self, rows: Sequence[Row]) -> list[Segment]:
        """A segment for each row, packed in this order."""
        segments = []
        start = 0
        for (count, _), alike in groupby(rows, key=_shape):
            lanes = {row.lane: self.lanes[row.lane] for row in alike}
            group = RowGroup(
                tokens=slice(start, start + len(lanes) * count),
                rows=len(lanes),
                state=StackedStates([lane.state for lane in lanes.values()]),
            )
            for index, lane in lanes.items():
                if lane.kv.length + count > lane.kv.capacity:
                    raise ValueError(f"lane {index} ran past its reserved capacity")
                tokens = slice(start, start + count)
                segments.append(Segment(tokens, lane.kv.length, lane.kv, group))
                start += count
        return segments

    def _unstack(self, lanes: Sequence[Lane]) -> None:
        stacked = [lane for lane in lanes if lane.state.stack]
        for lane in stacked:
            lane.state = lane.state.unstacked()
        if stacked:
            enqueue(arrays_of([lane.state for lane in stacked]))

    def _advance(self, lane: int, state: FrozenState, sampled: int) -> None:
        """Make the lane's part of the last step count, with so many of its samples."""
        assert self._last_step
        self.lanes[lane].state = state
        self.lanes[lane].kv.length = state.length
        if sampled:
            self.lanes[lane].sampler.advance(self._last_step.tokens_of(lane, sampled))


def _shape(row: Row) -> tuple[int, int]:
    """Rows with a draft are grouped apart from the others, since they move on later."""
    return token_count(row), row.drafted
