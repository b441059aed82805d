"""The `Engine` protocol over one contiguous cache per conversation."""

from collections import deque
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import accumulate, count
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.utils import maybe_set_recommended_wired_limit

from twinkv_common.engine import Arrays, CacheFullError, Masks, Row, Sample, Sampling
from twinkv_common.model.sharding import Sharding
from twinkv_common.model.sizing import ROOM_STEP, Limits, round_up
from twinkv_common.model.spec import ModelSpec

from . import transfer
from .cache import KvBuffer, Recurrent, empty_arrays, empty_recurrent
from .device import enqueue, return_memory
from .model import Forward, Segment
from .sampling import Sampler
from .step import Step, build_kernels, sample_count, token_count
from .weights import load_model


@dataclass
class _Lane:
    sequence: int
    recurrent: list[Recurrent]
    sampler: Sampler


class MlxEngine:
    def __init__(self, files: list[Path], spec: ModelSpec, limits: Limits) -> None:
        self._sharding = Sharding(spec, limits.tp_size)
        self._vocab, spec = spec.vocab, self._sharding.local
        self._spec, self._limits = spec, limits
        self._rank = mx.distributed.init().rank() if limits.tp_size > 1 else None
        self._dtype = mx.float32 if limits.dtype == "float32" else mx.bfloat16
        maybe_set_recommended_wired_limit()
        self._forward = Forward(
            load_model(files, self._sharding, self._rank or 0, self._dtype), spec, self._rank
        )
        self._token_bytes = spec.token_bytes(self._dtype.size)
        self._checkpoint_bytes = spec.checkpoint_bytes(self._dtype.size)
        self._handles = count()
        self.copied_tokens = 0  # KV copied so far
        self.reset()

    def reset(self) -> None:
        self._sequences: dict[int, KvBuffer] = {}
        self._checkpoints: dict[int, list[Recurrent]] = {}
        self._lanes: dict[int, _Lane] = {}
        self._tentative: dict[int, tuple[Segment, mx.array]] = {}  # with its hidden vectors
        self._unsettled: set[int] = set()
        self._next_states: dict[int, list[Recurrent]] = {}
        self._unread: deque[Step] = deque()
        self._last_step: Step | None = None
        mx.clear_cache()

    def close(self) -> None:
        vars(self).pop("_forward", None)
        self.reset()
        return_memory()

    def warm_up(self) -> None:
        build_kernels(self)

    def open(self, source: int | None, length: int, capacity: int) -> int:
        room = self._room_for(capacity)
        self._check_room(room * self._token_bytes)
        arrays = (
            empty_arrays(self._spec, self._dtype)
            if source is None
            else self._sequences[source].arrays
        )
        handle = next(self._handles)
        self._sequences[handle] = KvBuffer(list(arrays), length, room, borrowed=True)
        self._unsettled.add(handle)
        return handle

    def reserve(self, sequence: int, capacity: int) -> None:
        kv = self._sequences[sequence]
        if capacity > kv.room:
            room = self._room_for(capacity)
            self._check_room((room - kv.room) * self._token_bytes)
            kv.room = room
            self._unsettled.add(sequence)

    def trim(self, sequence: int, length: int) -> None:
        kv = self._sequences[sequence]
        kv.length = length
        # Shrinking costs a copy, so it waits until it gives back more than a step of growth.
        if kv.room > self._room_for(self._room_for(length) + 1):
            kv.room = self._room_for(length)
            self._unsettled.add(sequence)

    def checkpoint(self, lane: int) -> int:
        self._check_room(self._checkpoint_bytes)
        handle = next(self._handles)
        self._checkpoints[handle] = list(self._lanes[lane].recurrent)
        return handle

    def release(self, handle: int) -> None:
        if handle in self._checkpoints:
            del self._checkpoints[handle]
        else:
            del self._sequences[handle]
            self._unsettled.discard(handle)

    def start(
        self,
        lane: int,
        sequence: int,
        checkpoint: int | None,
        settings: Sampling,
        prompt: Sequence[int],
        reply: Sequence[int],
    ) -> None:
        if checkpoint is None:
            recurrent = empty_recurrent(self._spec, self._dtype)
        else:
            recurrent = list(self._checkpoints[checkpoint])
        self._lanes[lane] = _Lane(
            sequence, recurrent, Sampler(settings, self._vocab, prompt, reply)
        )

    def launch(self, rows: Sequence[Row]) -> None:
        self._settle()
        if rows[0].chained:
            assert self._last_step
            tokens = self._last_step.chained_tokens(rows)[None]
        else:
            tokens = mx.array([[token for row in rows for token in row.tokens]])
        self._last_step = Step(rows, *self._build(rows, tokens))
        self._unread.append(self._last_step)

    def _build(
        self, rows: Sequence[Row], tokens: mx.array
    ) -> tuple[mx.array | None, list[mx.array]]:
        segments, places, end = [], list[int](), 0
        for row in rows:
            lane = self._lanes[row.lane]
            kv = self._sequences[lane.sequence]
            if kv.length + token_count(row) > kv.room:
                raise ValueError(f"lane {row.lane} ran past its reserved room")
            span = slice(end, end := end + token_count(row))
            segments.append(Segment(span, kv, list(lane.recurrent), [] if row.drafted else None))
            places += range(end - sample_count(row), end)
        hidden = self._forward.hidden(tokens, segments)
        if self._spec.mtp:
            before = [
                part
                for s in segments
                for part in (s.recurrent[-1].matrix, hidden[:, s.tokens][:, :-1])
            ]
            self._forward.head(tokens, mx.concatenate(before, axis=1), segments)  # for its KV
        logits = self._forward.logits(hidden[0, mx.array(places)]) if places else None
        outputs: list[mx.array] = []
        for row, segment in zip(rows, segments, strict=True):
            if row.drafted:
                self._tentative[row.lane] = segment, hidden
            else:
                state = self._state_after(row.lane, segment, hidden, token_count(row))
                self._next_states[row.lane] = state
                outputs += [array for layer in state for array in layer]
            if self._spec.mtp or logits is None:
                outputs += [array[0, 0, 0, :2].sum() for array in segment.kv.arrays[-2:]]
        return logits, outputs

    def sample(self, masks: Masks, dropped: Set[int]) -> None:
        step = self._last_step
        assert step
        step.sample({row.lane: self._lanes[row.lane].sampler for row in step.rows}, masks, dropped)
        for row in step.rows:
            if row.drafted:
                continue
            state = self._next_states.pop(row.lane)
            if row.lane not in dropped:
                self._advance(row.lane, state, token_count(row), sample_count(row))

    def result(self) -> dict[int, list[Sample]]:
        return self._unread.popleft().result()

    def commit(self, kept: Mapping[int, int]) -> None:
        for lane, consumed in kept.items():
            state = self._state_after(lane, *self._tentative.pop(lane), consumed)
            self._advance(lane, state, consumed, consumed)
        enqueue([self._lanes[lane].recurrent for lane in kept])

    def draft(self, pending: Mapping[int, int]) -> dict[int, list[int]]:
        self._settle()
        lanes = [self._lanes[lane] for lane in pending]
        tokens = mx.array([list(pending.values())])
        hidden = mx.concatenate([lane.recurrent[-1].matrix for lane in lanes], axis=1)
        guesses = []
        # The KV that this writes past each sequence's end is overwritten later.
        for ahead in range(self._limits.draft):
            segments = [
                Segment(slice(n, n + 1), self._sequences[lane.sequence], [], ahead=ahead)
                for n, lane in enumerate(lanes)
            ]
            hidden = self._forward.head(tokens, hidden, segments)
            guesses.append(tokens := mx.argmax(self._forward.logits(hidden), axis=-1))
        rows: Any = mx.concatenate(guesses).T.tolist()
        return dict(zip(pending, rows, strict=True))

    def slide(self, source: int, ranges: Sequence[range], capacity: int) -> int:
        handle = self.open(source, sum(map(len, ranges)), capacity)
        arrays = self._sequences[handle].arrays
        starts = list(accumulate(map(len, ranges), initial=0))
        for n, old in enumerate(arrays):
            parts = [old[:, :, r.start : r.stop] for r in ranges]
            if n % 2 == 0:
                parts = [
                    self._forward.turned(keys, start - r.start)
                    for keys, r, start in zip(parts, ranges, starts, strict=False)
                ]
            arrays[n] = mx.concatenate(parts, axis=2)
        self._settle()
        return handle

    def export_kv(self, sequence: int, tokens: range) -> Arrays:
        own = transfer.export_kv(self._sequences[sequence], tokens)
        return transfer.to_host(own, self._sharding)

    def export_checkpoint(self, checkpoint: int) -> Arrays:
        own = transfer.export_checkpoint(self._checkpoints[checkpoint], self._spec.mtp)
        return transfer.to_host(own, self._sharding)

    def restore_kv(self, lane: int, arrays: Arrays, tokens: range) -> None:
        self._settle()
        kv = self._sequences[self._lanes[lane].sequence]
        transfer.restore_kv(kv, self._shard(arrays)["kv"][:, :, tokens.start : tokens.stop])

    def restore_checkpoint(self, lane: int, arrays: Arrays) -> None:
        self._lanes[lane].recurrent = transfer.restore_checkpoint(self._shard(arrays), self._dtype)

    def _shard(self, arrays: Arrays) -> Arrays:
        part, rank = self._sharding.part, self._rank or 0
        return {name: part(name, array, rank, np.concatenate) for name, array in arrays.items()}

    def _state_after(
        self, number: int, segment: Segment, hidden: mx.array, consumed: int
    ) -> list[Recurrent]:
        lane, state = self._lanes[number], segment.recurrent
        if segment.inputs and consumed < segment.tokens.stop - segment.tokens.start:
            state[: len(segment.inputs)] = self._forward.replay(
                lane.recurrent, segment.inputs, consumed
            )
        if self._spec.mtp:
            state[-1] = state[-1]._replace(
                matrix=hidden[:, mx.array([segment.tokens.start + consumed - 1])]
            )
        return state

    def _advance(self, number: int, state: list[Recurrent], consumed: int, sampled: int) -> None:
        lane = self._lanes[number]
        lane.recurrent = state
        self._sequences[lane.sequence].length += consumed
        if sampled:
            assert self._last_step
            lane.sampler.advance(self._last_step.tokens_of(number, sampled))

    def used_bytes(self) -> int:
        tokens = sum(kv.room for kv in self._sequences.values())
        return tokens * self._token_bytes + len(self._checkpoints) * self._checkpoint_bytes

    def _room_for(self, capacity: int) -> int:
        """Growth copies the cache, so it comes in steps of an eighth to a quarter of its size."""
        step = max(ROOM_STEP, 1 << max(capacity.bit_length() - 3, 0))
        return min(round_up(capacity, step), round_up(self._limits.ctx, ROOM_STEP))

    def _check_room(self, more: int) -> None:
        if self.used_bytes() + more > self._limits.cache_bytes:
            raise CacheFullError

    def _settle(self) -> None:
        waiting = [kv for h in self._unsettled if not (kv := self._sequences[h]).settled]
        self._unsettled.clear()
        for kv in sorted(waiting, key=lambda kv: kv.room - kv.arrays[0].shape[2]):  # shrink first
            kv.settle()
            self.copied_tokens += kv.length
        if waiting:
            mx.clear_cache()  # MLX would keep the old buffers, whose sizes do not come again
