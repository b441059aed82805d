"""The `Engine` protocol over a page pool: bookkeeping on the host, fixed shapes on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from twinkv_common.engine import Arrays, CacheFullError, Row, Sample, Sampling
from twinkv_common.sizing import Limits, round_up
from twinkv_common.spec import ModelSpec

from . import cache, model, mtp, transfer
from .cache import PAGE, KvPool, Live, Slots
from .kernels import Kernels
from .pages import PageAllocator
from .sampling import Sampler
from .weights import load_weights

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


class _Tentative(NamedTuple):
    """A step with drafts, until it is committed."""

    rows: Sequence[Row]
    batch: model.Batch
    inputs: list[list[model.Recurrence]]  # for each group of layers
    hidden: jax.Array


class JaxEngine:
    def __init__(self, files: list[Path], spec: ModelSpec, limits: Limits) -> None:
        self._spec, self._limits = spec, limits
        self._weights = load_weights(files, spec, limits.dtype)
        self._itemsize = limits.itemsize
        self._page_bytes = PAGE * spec.token_bytes(self._itemsize)
        self._checkpoint_pages = -(-spec.checkpoint_bytes(self._itemsize) // self._page_bytes)
        self._kernels = Kernels.choose(spec, limits)
        self._kernels.settle(self._weights)
        depth = len(spec.recurrent_layers)
        size = next(n for n in (4, 3, 2, 1) if depth % n == 0)
        self._groups = [slice(first, first + size) for first in range(0, depth, size)]
        self._batch_sizes = _doublings(1, 1 if limits.deterministic else limits.lanes)
        self._chunk_sizes = _doublings(_SMALLEST_CHUNK, limits.chunk)
        self._handles = count()
        self.copied_tokens = 0  # KV copied so far
        self.reset()

    def reset(self) -> None:
        pages = self._limits.cache_bytes // self._page_bytes
        self._held: dict[int, _Held] = {}
        self._lanes: dict[int, _Lane] = {}
        self._tentative: _Tentative | None = None
        self._allocator = PageAllocator(pages)
        self._cache: cache.Cache = []  # free the old pool before making the new one
        self._cache = cache.empty_cache(self._spec, pages, self._limits.lanes, self._itemsize)

    def warm_up(self) -> None:
        """Compile every program that a request can need."""
        # Groups of one form share their programs, so one of each is enough.
        groups, layers = self._groups, self._weights.layers
        self._groups = list({repr(jax.tree.map(jax.typeof, layers[g])): g for g in groups}.values())
        sequence = self.open(None, 0, 2 + self._limits.draft)
        settings = Sampling(logprobs=1)
        self.start(0, sequence, None, settings, [], [])
        for shape in [(n, 1) for n in self._batch_sizes] + [(1, n) for n in self._chunk_sizes]:
            self._held[sequence].length = 0
            self._run([Row(0, [0], True)], *shape)
        for size in self._batch_sizes if self._limits.draft else ():
            self._held[sequence].length = 0
            if self._spec.mtp:
                self._guess([Row(0, [0], False)], size)
            self._run([Row(0, [0, 0], True, drafted=1)], size, 1 + self._limits.draft)
            self.commit({0: 1})
        self._held[sequence].length = 1
        if self._limits.slides:
            self._put(
                model.move_tokens(
                    self._spec,
                    self._pools(),
                    *np.zeros((2, 2, _MOVED_AT_ONCE), np.int32),
                    np.zeros(_MOVED_AT_ONCE, np.int32),
                )
            )
        self.release(self.open(sequence, 1, 2))
        if self._checkpoint_pages:
            self.start(0, sequence, saved := self.checkpoint(0), settings, [], [])
        if self._limits.archives:
            self.restore(0, self.export(sequence, range(1)), range(1))
            if self._checkpoint_pages:
                self.restore(0, self.export(saved, range(0)), range(0))
        jax.block_until_ready(self._cache)  # type: ignore[no-untyped-call]
        for handle in list(self._held):
            self.release(handle)
        self._groups, self.copied_tokens = groups, 0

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
            self._put(cache.copy_page(self._pools(), np.int32(old), np.int32(held.pages[last])))
            self._allocator.release([old])
            self.copied_tokens += partial
        held.pages += fresh

    def trim(self, sequence: int, length: int) -> None:
        held = self._held[sequence]
        self._allocator.release(held.pages[_pages_for(length) :])
        held.pages, held.length = held.pages[: _pages_for(length)], length

    def checkpoint(self, lane: int) -> int:
        pages = self._allocator.take(self._checkpoint_pages)
        self._put(
            cache.save_lane(self._pools(), self._live(), np.int32(lane), np.array(pages, np.int32))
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
            self._put(cache.restore_lane(self._pools(), self._live(), np.int32(lane), pages))
        elif self._checkpoint_pages:
            self._put(cache.clear_lane(self._live(), np.int32(lane)))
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
        self._wait()
        return [samples.get(row.lane, []) for row in rows]

    def commit(self, kept: Mapping[int, int]) -> None:
        assert self._tentative
        (rows, batch, inputs, hidden), self._tentative = self._tentative, None
        counts = np.zeros(len(batch.counts), np.int32)
        counts[: len(rows)] = [kept.get(row.lane, 1) for row in rows]
        batch = batch._replace(counts=jax.device_put(counts))
        for group, recorded in zip(self._groups, inputs, strict=True):
            if recorded:
                at = [
                    n for n in range(group.start, group.stop) if isinstance(self._cache[n], Slots)
                ]
                layers, slots = [self._weights.layers[n] for n in at], [self._cache[n] for n in at]
                for n, after in zip(
                    at,
                    model.replay(self._spec, self._kernels, layers, slots, recorded, batch),
                    strict=True,
                ):
                    self._cache[n] = after
        self._advance(rows, counts.tolist(), batch, hidden)
        self._wait()

    def draft(self, pending: Mapping[int, int]) -> dict[int, list[int]]:
        rows = [Row(lane, [token], False) for lane, token in pending.items()]
        return dict(
            zip(pending, self._guess(rows, _bucket(self._batch_sizes, len(rows))), strict=False)
        )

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
            self._put(model.move_tokens(self._spec, self._pools(), *slots, after - before))
        new.length = len(places)
        self.copied_tokens += len(places) - unmoved
        return handle

    def export(self, handle: int, tokens: range) -> Arrays:
        if tokens:
            return transfer.export_kv(self._pools(), self._held[handle].pages, tokens)
        return transfer.export_checkpoint(self._pools(), self._live(), self._held[handle].pages)

    def restore(self, lane: int, arrays: Arrays, tokens: range) -> None:
        if "kv" in arrays:
            held, kv = self._lanes[lane].sequence, arrays["kv"][:, :, tokens.start : tokens.stop]
            self._put(transfer.restore_kv(self._pools(), held.pages, held.length, kv))
            held.length += len(tokens)
        else:
            self._put(transfer.restore_checkpoint(self._live(), np.int32(lane), dict(arrays)))
        self._wait()

    def used_bytes(self) -> int:
        return self._allocator.used * self._page_bytes

    def _wait(self) -> None:
        """A failure must surface in the call that caused it, before its state is published."""
        jax.block_until_ready(self._cache[-2:])  # type: ignore[no-untyped-call]

    def _run(self, rows: Sequence[Row], size: int, width: int) -> dict[int, list[Sample]]:
        tokens, batch, x = self._begin(rows, size, width)
        w, tentative, inputs = self._weights, any(row.drafted for row in rows), []
        hidden = x
        # On a CPU the dispatches of a lone token's step cost more than one long compile.
        whole = self._kernels.native and size * width == 1
        for group in [slice(0, len(w.layers))] if whole else self._groups:
            x, self._cache[group], recorded = model.run_layers(
                self._spec, self._kernels, tentative, w.layers[group], self._cache[group], x, batch
            )
            inputs.append(recorded)
        if self._spec.mtp:
            self._cache[-2], hidden = mtp.follow(
                self._spec,
                self._kernels,
                w._replace(layers=[]),
                *self._cache[-2:],
                tokens,
                x,
                batch,
            )
        if tentative:
            self._tentative = _Tentative(rows, batch, inputs, hidden)
        else:
            self._advance(rows, [len(row.tokens) for row in rows], batch, hidden)
        if not any(row.sample for row in rows):
            return {}
        if width > 1 and not tentative:
            x = model.last_hidden(x, batch.counts)
        return self._sample(
            rows, model.project(self._kernels, self._spec.norm_eps, w.norm, w.head, x), x.shape[1]
        )

    def _advance(
        self, rows: Sequence[Row], counts: list[int], batch: model.Batch, hidden: jax.Array
    ) -> None:
        for row, consumed in zip(rows, counts, strict=False):
            self._lanes[row.lane].sequence.length += consumed
        if self._spec.mtp:
            self._cache[-1] = mtp.carry_on(self._cache[-1], hidden, batch)

    def _guess(self, rows: Sequence[Row], size: int) -> list[list[int]]:
        w, inputs = self._weights._replace(layers=[]), self._begin(rows, size, 1)[:2]
        self._cache[-2], guesses = mtp.guess(
            self._spec, self._kernels, self._limits.draft, w, *self._cache[-2:], *inputs
        )
        return list(guesses.tolist())

    def _begin(
        self, rows: Sequence[Row], size: int, width: int
    ) -> tuple[jax.Array, model.Batch, jax.Array]:
        pages = round_up(self._limits.ctx, self._kernels.block) // PAGE
        packed = np.zeros((size, width + 3 + pages), np.int32)
        packed[:, width] = self._limits.lanes
        for line, row in zip(packed, rows, strict=False):
            held = self._lanes[row.lane].sequence
            if held.length + len(row.tokens) > len(held.pages) * PAGE:
                raise ValueError(f"lane {row.lane} ran past its reserved room")
            line[: len(row.tokens)] = row.tokens
            rest = [row.lane, held.length, len(row.tokens), *held.pages]
            line[width : width + len(rest)] = rest
        begun: tuple[jax.Array, model.Batch, jax.Array]
        begun = model.begin(self._weights.embedding, packed, width)
        return begun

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

    def _pools(self) -> list[KvPool]:
        return [layer for layer in self._cache if isinstance(layer, KvPool)]

    def _live(self) -> list[Live]:
        return [layer for layer in self._cache if not isinstance(layer, KvPool)]

    def _put(self, layers: Sequence[KvPool | Live]) -> None:
        """Replace the pools, or else the live states, whose old arrays were donated."""
        pools, new = isinstance(layers[0], KvPool), iter(layers)
        self._cache = [
            next(new) if isinstance(old, KvPool) == pools else old for old in self._cache
        ]


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _doublings(first: int, last: int) -> list[int]:
    return [first, *_doublings(2 * first, last)] if first < last else [last]


def _bucket(sizes: list[int], needed: int) -> int:
    return next(size for size in sizes if size >= needed)
