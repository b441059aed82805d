"""The `Engine` protocol over a page pool: bookkeeping on the host, fixed shapes on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import jax
import numpy as np

from twinkv_common.engine import CacheFullError, Row, Sample, Sampling
from twinkv_common.sizing import Limits, round_up
from twinkv_common.spec import ModelSpec

from . import cache, model, sampling
from .cache import PAGE, KvPool, Slots
from .pages import PageAllocator
from .weights import load_weights

_SMALLEST_CHUNK = 16


@dataclass
class _Held:
    """A sequence, or with no length, a checkpoint."""

    pages: list[int]
    length: int = 0


@dataclass
class _Lane:
    sequence: _Held
    settings: Sampling
    sampler: sampling.SamplerState
    drawn: int


class JaxEngine:
    def __init__(self, files: list[Path], spec: ModelSpec, limits: Limits) -> None:
        self._spec, self._limits = spec, limits
        self._weights = load_weights(files, spec, limits.dtype)
        self._itemsize = self._weights.embedding.dtype.itemsize
        self._page_bytes = PAGE * spec.token_bytes(self._itemsize)
        self._checkpoint_pages = -(-spec.checkpoint_bytes(self._itemsize) // self._page_bytes)
        # On a GPU each turn of the attention loop costs a round trip to the host.
        self._block = min(
            256 if jax.default_backend() == "cpu" else 4096, round_up(limits.ctx, PAGE)
        )
        self._group = next(n for n in (4, 3, 2, 1) if len(spec.recurrent_layers) % n == 0)
        self._batch_sizes = _doublings(1, limits.lanes)
        self._chunk_sizes = _doublings(_SMALLEST_CHUNK, limits.chunk)
        self._any_token = np.full(-(-spec.vocab // 8), 255, np.uint8)
        self._handles = count()
        self.copied_tokens = 0  # KV copied so far
        self.reset()

    def reset(self) -> None:
        pages = self._limits.cache_bytes // self._page_bytes
        self._held: dict[int, _Held] = {}
        self._lanes: dict[int, _Lane] = {}
        self._allocator = PageAllocator(pages)
        self._cache: cache.Cache = []  # free the old pool before making the new one
        self._cache = cache.empty_cache(self._spec, pages, self._limits.lanes, self._itemsize)

    def warm_up(self) -> None:
        """Compile every program that a request can need."""
        sequence = self.open(None, 0, 2)
        settings = Sampling(logprobs=1)
        self.start(0, sequence, None, settings, [], [])
        for shape in [(n, 1) for n in self._batch_sizes] + [(1, n) for n in self._chunk_sizes]:
            self._held[sequence].length = 0
            self._run([Row(0, [0], True)], *shape)
        self._held[sequence].length = 1
        self.open(sequence, 1, 2)
        if self._checkpoint_pages:
            self.start(0, sequence, self.checkpoint(0), settings, [], [])
        jax.block_until_ready(self._cache)  # type: ignore[no-untyped-call]
        for handle in list(self._held):
            self.release(handle)
        self.copied_tokens = 0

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
            cache.save_lane(self._pools(), self._slots(), np.int32(lane), np.array(pages, np.int32))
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
            self._put(cache.restore_lane(self._pools(), self._slots(), np.int32(lane), pages))
        elif self._checkpoint_pages:
            self._put(cache.clear_lane(self._slots(), np.int32(lane)))
        sampler = sampling.sampler_state(settings, self._spec.vocab, prompt, reply)
        self._lanes[lane] = _Lane(self._held[sequence], settings, sampler, len(reply))

    def step(self, rows: Sequence[Row]) -> list[Sample | None]:
        samples: dict[int, Sample] = {}
        if singles := [row for row in rows if len(row.tokens) == 1]:
            samples |= self._run(singles, _bucket(self._batch_sizes, len(singles)), 1)
        for row in rows:
            if len(row.tokens) > 1:
                samples |= self._run([row], 1, _bucket(self._chunk_sizes, len(row.tokens)))
        # A failure must surface in the step that caused it, before its state is published.
        jax.block_until_ready(self._cache[-1])  # type: ignore[no-untyped-call]
        return [samples.get(row.lane) for row in rows]

    def used_bytes(self) -> int:
        return self._allocator.used * self._page_bytes

    def _run(self, rows: Sequence[Row], size: int, width: int) -> dict[int, Sample]:
        tokens, batch = self._pack(rows, size, width)
        w = self._weights
        x = model.embed(w.embedding, tokens)
        for first in range(0, len(w.layers), self._group):
            group = slice(first, first + self._group)
            x, self._cache[group] = model.run_layers(
                self._spec, self._block, w.layers[group], self._cache[group], x, batch
            )
        for row in rows:
            self._lanes[row.lane].sequence.length += len(row.tokens)
        if not any(row.sample for row in rows):
            return {}
        if width > 1:
            x = model.last_hidden(x, batch.counts)
        logits = model.project(self._spec.norm_eps, w.norm, w.head, x)
        return self._sample([(row, logits[n]) for n, row in enumerate(rows) if row.sample])

    def _pack(self, rows: Sequence[Row], size: int, width: int) -> tuple[jax.Array, model.Batch]:
        tokens = np.zeros((size, width), np.int32)
        lanes = np.full(size, self._limits.lanes, np.int32)
        starts, counts = np.zeros((2, size), np.int32)
        table = np.zeros((size, round_up(self._limits.ctx, self._block) // PAGE), np.int32)
        for n, row in enumerate(rows):
            held = self._lanes[row.lane].sequence
            if held.length + len(row.tokens) > len(held.pages) * PAGE:
                raise ValueError(f"lane {row.lane} ran past its reserved room")
            tokens[n, : len(row.tokens)] = row.tokens
            lanes[n], starts[n], counts[n] = row.lane, held.length, len(row.tokens)
            table[n, : len(held.pages)] = held.pages
        on_device = jax.device_put([tokens, lanes, starts, counts, table])
        return on_device[0], model.Batch(*on_device[1:])

    def _sample(self, wanted: list[tuple[Row, jax.Array]]) -> dict[int, Sample]:
        pending = {}
        for (number, _, _, mask), logits in wanted:
            lane = self._lanes[number]
            key = np.array(lane.settings.noise_key(lane.drawn), np.uint32)
            allowed = (
                self._any_token
                if mask is None
                else np.frombuffer(mask, np.uint8, len(self._any_token))
            )
            token, lane.sampler = sampling.draw(logits, lane.sampler, key, allowed)
            lane.drawn += 1
            scores = None if lane.settings.logprobs is None else sampling.logprobs(logits, token)
            pending[number] = token, scores, logits if lane.settings.keep_logits else None
        samples = {}
        for number, (token, scores, logits) in jax.device_get(pending).items():
            sample = Sample(int(token), logits=() if logits is None else logits.tolist())
            if scores:
                best = list(zip(scores[2].tolist(), scores[1].tolist(), strict=True))
                shown = best[: self._lanes[number].settings.logprobs]
                sample = sample._replace(logprob=float(scores[0]), alternatives=shown)
            samples[number] = sample
        return samples

    def _keep(self, held: _Held) -> int:
        handle = next(self._handles)
        self._held[handle] = held
        return handle

    def _pools(self) -> list[KvPool]:
        return [layer for layer in self._cache if isinstance(layer, KvPool)]

    def _slots(self) -> list[Slots]:
        return [layer for layer in self._cache if isinstance(layer, Slots)]

    def _put(self, layers: Sequence[KvPool | Slots]) -> None:
        """Replace the layers of one kind, whose old arrays were donated."""
        kind, new = type(layers[0]), iter(layers)
        self._cache = [next(new) if isinstance(old, kind) else old for old in self._cache]


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _doublings(first: int, last: int) -> list[int]:
    return [first, *_doublings(2 * first, last)] if first < last else [last]


def _bucket(sizes: list[int], needed: int) -> int:
    return next(size for size in sizes if size >= needed)
