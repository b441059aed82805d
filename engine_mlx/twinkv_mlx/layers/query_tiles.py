"""How compressed attention cuts its queries into tiles, and what each query of a tile sees."""

from collections.abc import Sequence
from functools import cached_property

import mlx.core as mx
import numpy as np

from twinkv_common.model import layers as declared

from . import tiled_attention

MOST_QUERIES = 128  # Each query is scored against all the windows of its tile.
_SORT_VALUES = 8  # Metal's sort of one float32 takes about the memory of this many scores.


def values_per_query(spec: declared.CompressedAttention, context: int) -> int:
    """The size of a query's largest array: its scores, its chosen rows or the sort of its index."""
    rows = context // spec.rate if spec.rate else 0
    chosen = 0
    if spec.indexer and rows > spec.indexer.top_k:
        chosen = max(spec.indexer.top_k * spec.head_dim, _SORT_VALUES * rows)
        rows = spec.indexer.top_k
    return max(chosen, spec.heads * (spec.window + MOST_QUERIES + rows))


def tile_queries(spec: declared.CompressedAttention, sequences: int, context: int) -> int:
    """The most queries of each sequence in a tile."""
    fitting = tiled_attention.TILE_VALUES // (sequences * values_per_query(spec, context))
    return min(max(fitting, 1), MOST_QUERIES)


class QueryTile:
    """The same span of new tokens in each of some sequences. The layers of one sort share it.

    A query's scores are for the sink, the tile's windows, its sequence's *newest* row, and then
    *stored* rows. The newest is the last that has closed by the pass's end. Its slices are not all
    written, so it comes from the state. Each array here is `[queries, 1, ...]`.
    """

    def __init__(
        self, spec: declared.CompressedAttention, positions: Sequence[int], count: int, span: range
    ) -> None:
        """The sequences are at these positions, and each has `count` new tokens."""
        self.span = span
        self._spec = spec
        self._starts = np.array(positions)[:, None, None]
        self._offsets = np.array(span)[:, None]
        self._seen = np.zeros((len(positions), len(span), 1), int)
        self._newest = np.full_like(self._seen, -1)
        if spec.rate:
            self._seen += (self._starts + self._offsets + 1) // spec.rate
            self._newest += (self._starts + count) // spec.rate
        self._stored = np.clip(self._newest, 0, self._seen)
        self.stored_counts: list[int] = self._stored[:, -1, 0].tolist()  # that each sequence reads
        self.most_seen = int(self._seen.max())
        self.drops_rows = spec.indexer is not None and self.most_seen > spec.indexer.top_k

    @cached_property
    def seen(self) -> mx.array:
        """How many rows each query sees."""
        return _by_query(self._seen.astype(np.int32))

    @cached_property
    def stored(self) -> mx.array:
        """How many of those are stored."""
        return _by_query(self._stored.astype(np.int32))

    @cached_property
    def newest(self) -> mx.array:
        """The number of the newest row, or -1 if the query does not see it."""
        return _by_query(np.where(self._sees_newest(), self._newest, -1).astype(np.int32))

    @cached_property
    def window_mask(self) -> mx.array:
        """Over the sink and the windows."""
        return _by_query(self._window_mask())

    @cached_property
    def whole_mask(self) -> mx.array | None:
        """Over all the scores, if no rows are dropped. It is None if it would hide nothing."""
        parts = [self._window_mask()]
        if self._spec.rate:
            parts += [self._sees_newest(), np.arange(max(self.stored_counts)) < self._stored]
        mask = np.concatenate(parts, axis=-1)
        return None if mask.all() else _by_query(mask)

    def _sees_newest(self) -> np.ndarray:
        sees: np.ndarray = self._seen > self._stored
        return sees

    def _window_mask(self) -> np.ndarray:
        window = self._spec.window
        keys = np.arange(self.span.start - window + 1, self.span.stop)
        distance = self._offsets - keys
        is_seen = (distance >= 0) & (distance < window) & (self._starts + keys >= 0)
        return np.concatenate([np.ones_like(self._seen, bool), is_seen], axis=-1)


def query_tiles(
    spec: declared.CompressedAttention, positions: Sequence[int], count: int
) -> list[QueryTile]:
    size = tile_queries(spec, len(positions), max(positions) + count)
    spans = [range(start, min(start + size, count)) for start in range(0, count, size)]
    return [QueryTile(spec, positions, count, span) for span in spans]


def side_by_side(pieces: Sequence[mx.array], width: int) -> mx.array:
    """One sequence's scores for its pieces of rows, padded to the width of a batch."""
    scores = mx.concatenate(list(pieces), axis=-1)
    if scores.shape[-1] == width:
        return scores
    return mx.pad(scores, [(0, 0), (0, 0), (0, width - scores.shape[-1])])


def _by_query(array: np.ndarray) -> mx.array:
    return mx.array(array.reshape(-1, 1, array.shape[-1]))
