"""The `Engine` protocol over one contiguous cache per conversation."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import mlx.core as mx
from mlx_lm.utils import maybe_set_recommended_wired_limit

from twinkv_common.engine import CacheFullError, Row, Sample, Sampling
from twinkv_common.sizing import ROOM_STEP, Limits, round_up
from twinkv_common.spec import ModelSpec

from .cache import KvBuffer, Recurrent, empty_arrays, empty_recurrent
from .model import Forward, Segment
from .sampling import Sampler, finish
from .weights import load_model


@dataclass
class _Lane:
    sequence: int
    recurrent: list[Recurrent]
    sampler: Sampler


class MlxEngine:
    def __init__(self, files: list[Path], spec: ModelSpec, limits: Limits) -> None:
        self._spec, self._limits = spec, limits
        self._dtype = mx.float32 if limits.dtype == "float32" else mx.bfloat16
        maybe_set_recommended_wired_limit()
        self._forward = Forward(load_model(files, spec, self._dtype), spec)
        self._token_bytes = spec.token_bytes(self._dtype.size)
        self._checkpoint_bytes = spec.checkpoint_bytes(self._dtype.size)
        self._handles = count()
        self.copied_tokens = 0  # KV copied so far
        self.reset()

    def reset(self) -> None:
        self._sequences: dict[int, KvBuffer] = {}
        self._checkpoints: dict[int, list[Recurrent]] = {}
        self._lanes: dict[int, _Lane] = {}
        self._unsettled: set[int] = set()
        mx.clear_cache()

    def warm_up(self) -> None:
        """Build the kernels of a prefill and of a decode step."""
        self.start(0, self.open(None, 0, 3), None, Sampling(), [], [])
        self.step([Row(0, [0, 0], True)])
        self.step([Row(0, [0], True)])
        self.reset()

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
            sequence, recurrent, Sampler(settings, self._spec.vocab, prompt, reply)
        )

    def step(self, rows: Sequence[Row]) -> list[Sample | None]:
        self._settle()
        tokens: list[int] = []
        segments = []
        for row in rows:
            lane = self._lanes[row.lane]
            kv = self._sequences[lane.sequence]
            if kv.length + len(row.tokens) > kv.room:
                raise ValueError(f"lane {row.lane} ran past its reserved room")
            segments.append(
                Segment(slice(len(tokens), len(tokens) + len(row.tokens)), kv, lane.recurrent)
            )
            tokens += row.tokens
        hidden = self._forward.hidden(tokens, segments)
        ends = {}
        for row, segment in zip(rows, segments, strict=True):
            segment.kv.length += len(row.tokens)
            if row.sample:
                ends[row.lane] = segment.tokens.stop - 1
        drawn = {}
        if ends:
            logits = self._forward.logits(hidden[0, mx.array(list(ends.values()))])
            for n, row in enumerate(row for row in rows if row.sample):
                drawn[row.lane] = self._lanes[row.lane].sampler.draw(logits[n], row.mask)
        del (
            hidden
        )  # or its graph would hold views of the caches, and the next write would copy them
        mx.eval(drawn, [(segment.kv.arrays, segment.recurrent) for segment in segments])
        if len(tokens) > len(rows):
            mx.clear_cache()  # each chunk of a prefill leaves temporaries of a new size
        return [finish(drawn[row.lane]) if row.sample else None for row in rows]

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
