"""The `Engine` protocol over a page pool: bookkeeping on the host, fixed shapes on the device."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import jax
import numpy as np

from twinkv_common.engine import Arrays, Blocking, CacheFullError, Row, Sample, Sampling
from twinkv_common.model.sizing import Limits, round_up
from twinkv_common.model.spec import ModelSpec

from . import cache, model, transfer
from .cache import PAGE
from .graph import Graph
from .pages import PageAllocator
from .sampling import Sampler

_SMALLEST_CHUNK = 16
_MOVED_AT_ONCE = 1024


@dataclass
class _Held:
    """A sequence, or with no length, a checkpoint."""

    pages: list[int]
    length: int = 0


@dataclass
class _Lane:
    sequence: _Held
    sampler: Sampler


class JaxEngine(Blocking):
    def __init__(self, files: list[Path], spec: ModelSpec, limits: Limits) -> None:
        self._spec, self._limits, self._graph = spec, limits, Graph(files, spec, limits)
        own = self._graph.spec
        self._page_bytes = PAGE * own.token_bytes(limits.itemsize)
        self._checkpoint_pages = -(-own.checkpoint_bytes(limits.itemsize) // self._page_bytes)
        self._batch_sizes = _doublings(1, 1 if limits.deterministic else limits.lanes)
        self._chunk_sizes = _doublings(_SMALLEST_CHUNK, limits.chunk)
        self._handles = count()
        self.copied_tokens = 0  # KV copied so far
        self.reset()

    def reset(self) -> None:
        pages = self._limits.cache_bytes // self._page_bytes
        self._held: dict[int, _Held] = {}
        self._lanes: dict[int, _Lane] = {}
        self._tentative: Sequence[Row] = ()
        self._allocator = PageAllocator(pages)
        self._graph.reset(pages)

    def warm_up(self) -> None:
        with self._graph.compiling():
            self._call_every_program()
        for handle in list(self._held):
            self.release(handle)
        self.copied_tokens = 0

    def _call_every_program(self) -> None:
        sequence = self.open(None, 0, 2 + self._limits.draft)
        settings = Sampling(logprobs=1)
        self.start(0, sequence, None, settings, [], [])
        for shape in [(n, 1) for n in self._batch_sizes] + [(1, n) for n in self._chunk_sizes]:
            self._held[sequence].length = 0
            self._run([Row(0, [0], True)], *shape)
        for size in self._batch_sizes if self._limits.draft else ():
            self._held[sequence].length = 0
            if self._spec.mtp:
                self._graph.guess(self._pack([Row(0, [0], False)], size, 1))
            self._run([Row(0, [0, 0], True, drafted=1)], size, 1 + self._limits.draft)
            self.commit({0: 1})
        self._held[sequence].length = 1
        if self._limits.slides:
            self._move(
                np.zeros((2, 2, _MOVED_AT_ONCE), np.int32), np.zeros(_MOVED_AT_ONCE, np.int32)
            )
        self.release(self.open(sequence, 1, 2))
        if self._checkpoint_pages:
            self.start(0, sequence, saved := self.checkpoint(0), settings, [], [])
        if self._limits.archives:
            self.restore(0, self.export(sequence, range(1)), range(1))
            if self._checkpoint_pages:
                self.restore(0, self.export(saved, range(0)), range(0))

    def open(self, source: int | None, length: int, capacity: int) -> int:
        shared = [] if source is None else self._held[source].pages[: _pages_for(length)]
        handle = self._keep(_Held(self._allocator.share(shared), length))
        try:
            self.reserve(handle, capacity)
        except CacheFullError:
            self.release(handle)
            raise
        return handle

    def reserve(self, sequence: int, capacity: int) -> None:
        held = self._held[sequence]
        last, partial = divmod(held.length, PAGE)
        # Pages are shared only while nobody writes to them.
        must_copy = partial > 0 and self._allocator.is_shared(held.pages[last])
        fresh = self._allocator.take(max(_pages_for(capacity) - len(held.pages), 0) + must_copy)
        if must_copy:
            old, held.pages[last] = held.pages[last], fresh.pop()
            self._graph.update(
                cache.copy_page, self._graph.pools, np.int32(old), np.int32(held.pages[last])
            )
            self._allocator.release([old])
            self.copied_tokens += partial
        held.pages += fresh

    def trim(self, sequence: int, length: int) -> None:
        held = self._held[sequence]
        self._allocator.release(held.pages[_pages_for(length) :])
        held.pages, held.length = held.pages[: _pages_for(length)], length

    def checkpoint(self, lane: int) -> int:
        pages = self._allocator.take(self._checkpoint_pages)
        self._graph.update(
            cache.save_lane,
            self._graph.pools,
            self._graph.live,
            np.int32(lane),
            np.array(pages, np.int32),
        )
        return self._keep(_Held(pages))

    def release(self, handle: int) -> None:
        self._allocator.release(self._held.pop(handle).pages)

    def start(
        self,
        lane: int,
        sequence: int,
        checkpoint: int | None,
        settings: Sampling,
        prompt: Sequence[int],
        reply: Sequence[int],
    ) -> None:
        if checkpoint is not None:
            pages = np.array(self._held[checkpoint].pages, np.int32)
            self._graph.update(
                cache.restore_lane, self._graph.pools, self._graph.live, np.int32(lane), pages
            )
        elif self._checkpoint_pages:
            self._graph.update(cache.clear_lane, self._graph.live, np.int32(lane))
        sampler = Sampler(settings, self._spec.vocab, prompt, reply)
        self._lanes[lane] = _Lane(self._held[sequence], sampler)

    def step(self, rows: Sequence[Row]) -> list[list[Sample]]:
        samples: dict[int, list[Sample]] = {}
        if decodes := [row for row in rows if len(row.tokens) - row.drafted == 1]:
            width = 1 + self._limits.draft * any(row.drafted for row in decodes)
            samples |= self._run(decodes, _bucket(self._batch_sizes, len(decodes)), width)
        for row in rows:
            if len(row.tokens) - row.drafted > 1:
                samples |= self._run([row], 1, _bucket(self._chunk_sizes, len(row.tokens)))
        self._graph.wait()
        return [samples.get(row.lane, []) for row in rows]

    def commit(self, kept: Mapping[int, int]) -> None:
        counts = [kept.get(row.lane, 1) for row in self._tentative]
        self._graph.commit(counts)
        self._advance(self._tentative, counts)
        self._graph.wait()

    def draft(self, pending: Mapping[int, int]) -> dict[int, list[int]]:
        rows = [Row(lane, [token], False) for lane, token in pending.items()]
        packed = self._pack(rows, _bucket(self._batch_sizes, len(rows)), 1)
        return dict(zip(pending, self._graph.guess(packed), strict=False))

    def slide(self, source: int, ranges: Sequence[range], capacity: int) -> int:
        unmoved = len(ranges[0]) if ranges[0].start == 0 else 0
        handle = self.open(source, unmoved, capacity)
        old, new = self._held[source], self._held[handle]
        places = np.concatenate([np.array(r, np.int32) for r in ranges])
        for first in range(unmoved, len(places), _MOVED_AT_ONCE):
            # Padding repeats the last token's move.
            after = np.minimum(
                np.arange(first, first + _MOVED_AT_ONCE, dtype=np.int32), len(places) - 1
            )
            before = places[after]
            slots = (
                np.stack([np.array(held.pages, np.int32)[at // PAGE], at % PAGE])
                for held, at in ((old, before), (new, after))
            )
            self._move(slots, after - before)
        new.length = len(places)
        self.copied_tokens += len(places) - unmoved
        return handle

    def export(self, handle: int, tokens: range) -> Arrays:
        if tokens:
            return transfer.export_kv(self._graph, self._held[handle].pages, tokens)
        return transfer.export_checkpoint(self._graph, self._held[handle].pages)

    def restore(self, lane: int, arrays: Arrays, tokens: range) -> None:
        if "kv" in arrays:
            held, kv = self._lanes[lane].sequence, arrays["kv"][:, :, tokens.start : tokens.stop]
            transfer.restore_kv(self._graph, held.pages, held.length, kv)
            held.length += len(tokens)
        else:
            transfer.restore_checkpoint(self._graph, lane, arrays)
        self._graph.wait()

    def used_bytes(self) -> int:
        return self._allocator.used * self._page_bytes

    def _run(self, rows: Sequence[Row], size: int, width: int) -> dict[int, list[Sample]]:
        tentative, sample = any(row.drafted for row in rows), any(row.sample for row in rows)
        logits = self._graph.forward(self._pack(rows, size, width), width, tentative, sample)
        if tentative:
            self._tentative = rows
        else:
            self._advance(rows, [len(row.tokens) for row in rows])
        return self._sample(rows, logits, len(logits) // size)

    def _advance(self, rows: Sequence[Row], counts: list[int]) -> None:
        for row, consumed in zip(rows, counts, strict=True):
            self._lanes[row.lane].sequence.length += consumed

    def _move(self, slots: Iterable[np.ndarray], shift: np.ndarray) -> None:
        self._graph.update(model.move_tokens, self._graph.spec, self._graph.pools, *slots, shift)

    def _pack(self, rows: Sequence[Row], size: int, width: int) -> np.ndarray:
        """As `model.begin` reads it."""
        pages = round_up(self._limits.ctx, self._graph.kernels.block) // PAGE
        packed = np.zeros((size, width + 3 + pages), np.int32)
        packed[:, width] = self._limits.lanes
        for line, row in zip(packed, rows, strict=False):
            held = self._lanes[row.lane].sequence
            if held.length + len(row.tokens) > len(held.pages) * PAGE:
                raise ValueError(f"lane {row.lane} ran past its reserved room")
            line[: len(row.tokens)] = row.tokens
            rest = [row.lane, held.length, len(row.tokens), *held.pages]
            line[width : width + len(rest)] = rest
        return packed

    def _sample(
        self, rows: Sequence[Row], logits: list[jax.Array], width: int
    ) -> dict[int, list[Sample]]:
        """Draw in rounds, as each draw changes the penalties of the next."""
        samples: dict[int, list[Sample]] = {row.lane: [] for row in rows}
        going = {n: row for n, row in enumerate(rows) if row.sample}
        for turn in range(width):
            drawn = {
                n: self._lanes[row.lane].sampler.draw(
                    logits[n * width + turn], row.masks[turn] if row.masks else None
                )
                for n, row in going.items()
            }
            for n, arrays in jax.device_get(drawn).items():
                row = going[n]
                samples[row.lane].append(sample := self._lanes[row.lane].sampler.finish(*arrays))
                if not row.agrees(turn, sample.token):
                    del going[n]
        return samples

    def _keep(self, held: _Held) -> int:
        handle = next(self._handles)
        self._held[handle] = held
        return handle


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _doublings(first: int, last: int) -> list[int]:
    return [first, *_doublings(2 * first, last)] if first < last else [last]


def _bucket(sizes: list[int], needed: int) -> int:
    return next(size for size in sizes if size >= needed)
