"""A step, from `launch` to `result`. Its decodes are one batch, and each prefill is another."""

from collections import deque
from collections.abc import Mapping, Sequence, Set
from itertools import product
from typing import NamedTuple

import jax

from twinkv_common.engine import Masks, Row, Sample, Sampling
from twinkv_common.model.sizing import Limits

from .cache.pages import Allocation
from .cache.pool import PAGE
from .cache.store import Cache
from .layers.batch import CHAINED, BatchRow, Shape
from .model import Forward, Model
from .sampling import Sampler, UnreadSamples

_SMALLEST_CHUNK = 16


class _Launched(NamedTuple):
    """One batch of a step."""

    rows: Sequence[Row]
    forward: Forward


class _Unread(NamedTuple):
    samples: list[UnreadSamples]
    unsampled: list[jax.Array]  # the outputs of the batches that have no samples


class Stepper:
    """The lanes, and the steps in flight. Only the device thread uses it.

    Its methods are those of the `Engine` protocol. A lane's sequence grows, and its state that
    cannot be rewound is final, at `sample`, or at `commit` if the lane's batch has drafts.
    """

    def __init__(self, model: Model, cache: Cache, limits: Limits, vocab: int) -> None:
        self._model = model
        self._cache = cache
        self._limits = limits
        self._batch_sizes = _doublings(1, 1 if limits.deterministic else limits.lanes)
        self._chunk_sizes = _doublings(_SMALLEST_CHUNK, limits.chunk)
        self._sampler = Sampler(
            model, lanes=limits.lanes, most_rows=self._batch_sizes[-1], vocab=vocab
        )
        self.sequences: dict[int, Allocation] = {}  # by lane
        self._launched: list[_Launched] = []
        self._uncommitted: _Launched | None = None
        self._unread: deque[_Unread] = deque()

    def start(
        self,
        lane: int,
        sequence: Allocation,
        settings: Sampling,
        prompt: Sequence[int],
        reply: Sequence[int],
    ) -> None:
        self.sequences[lane] = sequence
        self._sampler.start(lane, settings, prompt, reply)

    def warm_up(self, lane: int) -> None:
        """Run a batch of every shape in this lane, whose sequence has capacity for a draft."""
        plain = Row(lane, [0], sample=True)
        drafted = Row(lane, [0, 0], sample=True, drafted=1)
        batches = [(plain, Shape(rows, 1)) for rows in self._batch_sizes]
        batches += [(plain, Shape(1, tokens)) for tokens in self._chunk_sizes]
        if self._limits.draft:
            batches += [
                (drafted, Shape(rows, 1 + self._limits.draft)) for rows in self._batch_sizes
            ]
        variants = [Sampling()]
        if not self._model.kernels.cpu:  # a GPU's sampler has other programs for logprobs
            variants.append(Sampling(logprobs=1))
        for settings, (row, shape) in product(variants, batches):
            self._sampler.start(lane, settings, [], [])
            self.sequences[lane].length = 0
            if row.drafted and self._model.spec.mtp:
                self._draft([plain], Shape(shape.rows, 1))
            self._launched = [self._launch_batch([row], shape)]
            self.sample({}, frozenset())
            self.result()
            if row.drafted:
                self.commit({lane: 1})

    def launch(self, rows: Sequence[Row]) -> None:
        decodes = [row for row in rows if _is_decode(row)]
        prefills = [row for row in rows if not _is_decode(row)]
        self._launched = []
        if decodes:
            tokens = 1 + self._limits.draft if _has_drafts(decodes) else 1
            shape = Shape(rows=_bucket(self._batch_sizes, len(decodes)), tokens=tokens)
            self._launched.append(self._launch_batch(decodes, shape))
        for row in prefills:
            shape = Shape(rows=1, tokens=_bucket(self._chunk_sizes, len(row.tokens)))
            self._launched.append(self._launch_batch([row], shape))

    def sample(self, masks: Masks, dropped: Set[int]) -> None:
        unread = _Unread(samples=[], unsampled=[])
        for launched in self._launched:
            due = {
                index: row
                for index, row in enumerate(launched.rows)
                if row.sample and row.lane not in dropped
            }
            if due:
                unread.samples.append(self._sample_batch(launched, due, masks))
            else:
                unread.unsampled.append(launched.forward.hidden)
            if _has_drafts(launched.rows):
                self._uncommitted = launched
            else:
                counts = [0 if row.lane in dropped else len(_tokens(row)) for row in launched.rows]
                self._keep(launched, counts)
        self._launched = []
        self._unread.append(unread)

    def result(self) -> dict[int, list[Sample]]:
        unread = self._unread.popleft()
        # A batch that failed must raise here, before the caller publishes its state.
        for hidden in unread.unsampled:
            hidden.block_until_ready()
        by_lane = {}
        for samples in unread.samples:
            by_lane.update(self._sampler.read(samples))
        return by_lane

    def commit(self, kept: Mapping[int, int]) -> None:
        launched = self._uncommitted
        assert launched
        self._uncommitted = None
        # A row that had no draft keeps its one token.
        self._keep(launched, [kept.get(row.lane, 1) for row in launched.rows])

    def draft(self, pending: Mapping[int, int]) -> dict[int, list[int]]:
        rows = [Row(lane, [token], sample=False) for lane, token in pending.items()]
        drafts = self._draft(rows, Shape(rows=_bucket(self._batch_sizes, len(rows)), tokens=1))
        return dict(zip(pending, drafts, strict=True))

    def _draft(self, rows: Sequence[Row], shape: Shape) -> list[list[int]]:
        return self._model.draft(
            self._cache, self._batch_rows(rows), shape, last_tokens=self._sampler.last_tokens
        )

    def _launch_batch(self, rows: Sequence[Row], shape: Shape) -> _Launched:
        # Only a chained row can be dropped, but other decodes share its programs.
        may_be_dropped = self._limits.lookahead and shape.tokens == 1
        forward = self._model.forward(
            self._cache,
            self._batch_rows(rows),
            shape,
            last_tokens=self._sampler.last_tokens,
            tentative=may_be_dropped or _has_drafts(rows),
        )
        return _Launched(rows, forward)

    def _batch_rows(self, rows: Sequence[Row]) -> list[BatchRow]:
        batch_rows = [BatchRow(row.lane, _tokens(row), self.sequences[row.lane]) for row in rows]
        for row in batch_rows:
            if row.sequence.length + len(row.tokens) > len(row.sequence.pages) * PAGE:
                raise ValueError(f"lane {row.lane} ran past its reserved capacity")
        return batch_rows

    def _sample_batch(
        self, launched: _Launched, due: Mapping[int, Row], masks: Masks
    ) -> UnreadSamples:
        hidden = launched.forward.hidden
        if launched.forward.shape.tokens > 1 and not _has_drafts(launched.rows):
            hidden = self._model.last_hidden(launched.forward)
        return self._sampler.sample(hidden, due, masks)

    def _keep(self, launched: _Launched, counts: Sequence[int]) -> None:
        """Make so many of each row's tokens part of its lane for good."""
        self._model.commit(self._cache, launched.forward, counts)
        for row, count in zip(launched.rows, counts, strict=True):
            self.sequences[row.lane].length += count


def _tokens(row: Row) -> Sequence[int]:
    return [CHAINED] if row.chained else row.tokens


def _is_decode(row: Row) -> bool:
    return len(_tokens(row)) - row.drafted == 1


def _has_drafts(rows: Sequence[Row]) -> bool:
    return any(row.drafted for row in rows)


def _doublings(first: int, last: int) -> list[int]:
    """The sizes that are compiled: `first`, its doublings below `last`, and `last`."""
    sizes = []
    size = first
    while size < last:
        sizes.append(size)
        size *= 2
    return [*sizes, last]


def _bucket(sizes: list[int], needed: int) -> int:
    return next(size for size in sizes if size >= needed)
