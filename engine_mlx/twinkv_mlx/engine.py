"""The `Engine` protocol over one contiguous cache per conversation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.utils import maybe_set_recommended_wired_limit

from twinkv_common.engine import (
    Arrays,
    Blocking,
    CacheFullError,
    Engine,
    Row,
    Sample,
    Sampling,
    run_step,
)
from twinkv_common.model.sharding import Sharding
from twinkv_common.model.sizing import ROOM_STEP, Limits, round_up
from twinkv_common.model.spec import ModelSpec

from . import transfer
from .cache import KvBuffer, Recurrent, empty_arrays, empty_recurrent
from .model import Forward, Segment
from .sampling import Sampler, finish
from .weights import load_model


@dataclass
class _Lane:
    sequence: int
    recurrent: list[Recurrent]
    sampler: Sampler


class _Step(NamedTuple):
    segments: list[Segment]
    hidden: mx.array
    logits: mx.array


class MlxEngine(Blocking):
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
        self._ahead: tuple[object, _Step] | None = None  # a step begun early, and its inputs
        mx.clear_cache()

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
        kv.length, self._ahead = length, None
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
            self._ahead = None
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
        self._ahead = None
        if checkpoint is None:
            recurrent = empty_recurrent(self._spec, self._dtype)
        else:
            recurrent = list(self._checkpoints[checkpoint])
        self._lanes[lane] = _Lane(
            sequence, recurrent, Sampler(settings, self._vocab, prompt, reply)
        )

    def step(self, rows: Sequence[Row]) -> list[list[Sample]]:
        self._settle()
        ahead, self._ahead = self._ahead, None
        if ahead and ahead[0] == _inputs(rows):
            step = ahead[1]
        else:
            step = self._launch(rows, mx.array([[token for row in rows for token in row.tokens]]))
        for row, segment in zip(rows, step.segments, strict=True):
            if row.drafted:
                self._tentative[row.lane] = segment, step.hidden
            else:
                self._advance(row.lane, segment, step.hidden, len(row.tokens))
        if all(row.again for row in rows):
            return self._sample_and_go_on(rows, step.logits)
        samples = self._sample(rows, step.logits)
        mx.eval(
            [
                (s.kv.arrays, self._lanes[r.lane].recurrent)
                for r, s in zip(rows, step.segments, strict=True)
            ]
        )
        if any(len(row.tokens) - row.drafted > 1 for row in rows):
            mx.clear_cache()  # each chunk of a prefill leaves temporaries of a new size
        return samples

    def _launch(self, rows: Sequence[Row], tokens: mx.array) -> _Step:
        """Start a forward pass. It writes KV past each sequence's end, and changes nothing else."""
        segments, places, end = [], list[int](), 0
        for row in rows:
            lane = self._lanes[row.lane]
            kv = self._sequences[lane.sequence]
            if kv.length + len(row.tokens) > kv.room:
                raise ValueError(f"lane {row.lane} ran past its reserved room")
            span = slice(end, end := end + len(row.tokens))
            segments.append(Segment(span, kv, list(lane.recurrent), [] if row.drafted else None))
            places += range(end - 1 - row.drafted, end) if row.sample else ()
        hidden = self._forward.hidden(tokens, segments)
        if self._spec.mtp:
            before = [
                part
                for s in segments
                for part in (s.recurrent[-1].matrix, hidden[:, s.tokens][:, :-1])
            ]
            self._forward.head(tokens, mx.concatenate(before, axis=1), segments)  # for its KV
        logits = self._forward.logits(hidden[0, mx.array(places)]) if places else mx.zeros(0)
        states = [(s.kv.arrays, None if s.inputs else s.recurrent) for s in segments]
        mx.async_eval(logits, states)  # type: ignore[no-untyped-call]
        return _Step(segments, hidden, logits)

    def _sample_and_go_on(self, rows: Sequence[Row], logits: mx.array) -> list[list[Sample]]:
        """Queue the next step before this one's tokens are read, so that the device never waits."""
        drawn = [self._draw(row, logits[n], 0) for n, row in enumerate(rows)]
        mx.async_eval(drawn)  # type: ignore[no-untyped-call]
        following = self._launch(rows, mx.stack([arrays["token"] for arrays in drawn])[None])
        samples = [[finish(arrays)] for arrays in drawn]
        expected = [row._replace(tokens=[s.token]) for row, [s] in zip(rows, samples, strict=True)]
        self._ahead = _inputs(expected), following
        return samples

    def _draw(self, row: Row, logits: mx.array, turn: int) -> dict[str, mx.array]:
        return self._lanes[row.lane].sampler.draw(logits, row.masks[turn] if row.masks else None)

    def commit(self, kept: Mapping[int, int]) -> None:
        for lane, consumed in kept.items():
            self._advance(lane, *self._tentative.pop(lane), consumed)
        mx.eval([self._lanes[lane].recurrent for lane in kept])

    def draft(self, pending: Mapping[int, int]) -> dict[int, list[int]]:
        self._ahead = None  # whose KV for the head this would overwrite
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

    def export(self, handle: int, tokens: range) -> Arrays:
        if tokens:
            own = transfer.export_kv(self._sequences[handle], tokens)
        else:
            own = transfer.export_checkpoint(self._checkpoints[handle], self._spec.mtp)
        return transfer.to_host(own, self._sharding)

    def restore(self, lane: int, arrays: Arrays, tokens: range) -> None:
        self._settle()
        part, rank = self._sharding.part, self._rank or 0
        arrays = {name: part(name, array, rank, np.concatenate) for name, array in arrays.items()}
        if "kv" in arrays:
            kv = self._sequences[self._lanes[lane].sequence]
            transfer.restore_kv(kv, arrays["kv"][:, :, tokens.start : tokens.stop])
        else:
            self._lanes[lane].recurrent = transfer.restore_checkpoint(arrays, self._dtype)

    def _advance(self, number: int, segment: Segment, hidden: mx.array, consumed: int) -> None:
        lane, state = self._lanes[number], segment.recurrent
        if segment.inputs and consumed < segment.tokens.stop - segment.tokens.start:
            state[: len(segment.inputs)] = self._forward.replay(
                lane.recurrent, segment.inputs, consumed
            )
        if self._spec.mtp:
            state[-1] = state[-1]._replace(
                matrix=hidden[:, mx.array([segment.tokens.start + consumed - 1])]
            )
        lane.recurrent = state
        segment.kv.length += consumed

    def _sample(self, rows: Sequence[Row], logits: mx.array) -> list[list[Sample]]:
        """Draw in rounds, as each draw changes the penalties of the next."""
        samples: list[list[Sample]] = [[] for _ in rows]
        firsts = list(accumulate((row.sample + row.drafted for row in rows), initial=0))
        going, turn = {n: row for n, row in enumerate(rows) if row.sample}, 0
        while going:
            drawn = [self._draw(row, logits[firsts[n] + turn], turn) for n, row in going.items()]
            mx.eval(drawn)
            for (n, row), arrays in zip(list(going.items()), drawn, strict=True):
                samples[n].append(sample := finish(arrays))
                if not row.agrees(turn, sample.token):
                    del going[n]
            turn += 1
        return samples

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
            self._ahead = None  # its KV was not copied
            mx.clear_cache()  # MLX would keep the old buffers, whose sizes do not come again


def build_kernels(engine: Engine) -> None:
    """Those of a prefill and of a decode step."""
    engine.start(0, engine.open(None, 0, 3), None, Sampling(), [], [])
    run_step(engine, [Row(0, [0, 0], True)])
    run_step(engine, [Row(0, [0], True)])
    engine.reset()


def _inputs(rows: Sequence[Row]) -> object:
    return [(row.lane, list(row.tokens), row.sample, row.drafted) for row in rows]
