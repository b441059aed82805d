"""One softmax over a sink, a window of tokens, and compressed rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...cache.compressed_rows import CompressedRows
from .attention import attend, scale_queries
from .indexer import NO_ROW
from .tiling import Tile, Tiling, fold_blocks, map_tiles


class _Softmax(NamedTuple):
    """Attention over some of the keys."""

    output: Array  # [B, T, H, D]
    log_total: Array  # [B, T, H, 1]

    def including(self, queries: Array, vectors: Array, seen: Array) -> "_Softmax":
        """With `vectors [B, S, D]` too, or each query's `[B, T, S, D]`. `seen` is `[B, T, S]`."""
        shared = vectors.reshape(-1, vectors.shape[-2], 1, vectors.shape[-1])
        queries = queries.reshape(len(shared), -1, 1, *queries.shape[-2:])
        output, log_total = attend(queries, shared, shared, seen.reshape(*queries.shape[:2], -1))
        log_total = log_total.reshape(self.log_total.shape)
        share = lax.logistic(log_total - self.log_total)
        return _Softmax(
            output=self.output + share * (output.reshape(self.output.shape) - self.output),
            log_total=jnp.logaddexp(self.log_total, log_total),
        )


def compressed_attention(
    queries: Array,
    recent: Array,
    positions: Array,
    sinks: Array,
    *,
    rows: CompressedRows | None,
    chosen: Array | None,
    tiling: Tiling,
) -> Array:
    """Attention of `queries [B, T, H, D]`. The scores are divided by the square root of D.

    `recent [B, window + T, D]` has the vectors of the tokens up to the last query's. A query reads
    only its `chosen [B, T, K]` rows, or without an indexer all that it sees.
    """
    count = queries.shape[1]
    window = recent.shape[1] - count
    scaled = scale_queries(queries, recent.dtype)

    def attend_tile(tile: Tile) -> Array:
        own = tile.of(scaled)
        sink = _Softmax(
            output=jnp.zeros(own.shape),
            log_total=jnp.broadcast_to(sinks[:, None], (*own.shape[:-1], 1)),
        )
        tokens = tile._replace(size=window + tile.size).of(recent)
        softmax = sink.including(own, tokens, _in_window(tile.of(positions), window))
        if rows is None:
            return softmax.output
        if chosen is not None:
            indices = tile.of(chosen)
            vectors = rows.read(jnp.maximum(indices, 0).reshape(len(indices), -1))
            return softmax.including(
                own, vectors.reshape(*indices.shape, -1), indices != NO_ROW
            ).output
        visible = rows.visible_from(tile.of(positions))

        def include(softmax: _Softmax, indices: Array, block: Array) -> _Softmax:
            return softmax.including(own, block, indices < visible)

        return fold_blocks(include, softmax, rows, own, tiling).output

    return map_tiles(attend_tile, count, tiling)


def _in_window(positions: Array, window: int) -> Array:
    """`[B, T, window + T]`: which of a tile's recent tokens each of its queries sees."""
    key_positions = positions[:, :1, None] - window + jnp.arange(window + positions.shape[1])
    distance = positions[..., None] - key_positions
    return (key_positions >= 0) & (distance >= 0) & (distance < window)
