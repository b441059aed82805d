"""Attention over a window and compressed rows, in memory that does not grow with the context.

Queries go a tile at a time. For each tile, the rows are scored or attended to a block at a time.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from ...cache.compressed_rows import CompressedRows
from .attention import attend, scale_queries
from .einsum import einsum

_SCORE_BYTES = 4

Carry = TypeVar("Carry")


class Tiling(NamedTuple):
    queries: int  # the most tokens of a batch row in one tile
    block_bytes: int  # for a block of rows and its scores
    # A GPU would wait for the host at each turn of a loop over the live rows. So it walks the whole
    # table, which the host has cut to about the live length.
    whole_table: bool


CPU_TILING = Tiling(queries=64, block_bytes=4 << 20, whole_table=False)
GPU_TILING = Tiling(queries=256, block_bytes=256 << 20, whole_table=True)


class Index(NamedTuple):
    """What the indexer chooses rows by."""

    queries: Array  # [B, T, heads, dim]
    head_weights: Array  # [B, T, heads], scaled
    keys: CompressedRows
    top_k: int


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
    starts: Array,
    sinks: Array,
    *,
    rows: CompressedRows | None,
    index: Index | None,
    tiling: Tiling,
) -> Array:
    """Attention of `queries [B, T, H, D]`, the first of which are at `starts`.

    `recent [B, window + T, D]` has the vectors of the tokens from `starts - window` on. The scores
    are divided by the square root of D.
    """
    count = queries.shape[1]
    window = recent.shape[1] - count
    size = count if count <= tiling.queries else math.gcd(count, tiling.queries)
    scaled = scale_queries(queries, recent.dtype)

    def attend_tile(first: Array) -> Array:
        def tile_of(array: Array, length: int = size) -> Array:
            return lax.dynamic_slice_in_dim(array, first, length, axis=1)

        tile = tile_of(scaled)
        positions = starts[:, None] + first + jnp.arange(size)
        sink = _Softmax(
            output=jnp.zeros(tile.shape),
            log_total=jnp.broadcast_to(sinks[:, None], (*tile.shape[:-1], 1)),
        )
        softmax = sink.including(
            tile, tile_of(recent, window + size), _in_window(positions, window)
        )
        if rows is None:
            return softmax.output
        visible = (positions + 1) // rows.rate
        if index is None:
            return _include_all(softmax, tile, rows, visible, tiling).output
        tile_index = index._replace(
            queries=tile_of(index.queries), head_weights=tile_of(index.head_weights)
        )
        chosen, is_chosen = choose_rows(tile_index, visible, tiling)
        vectors = rows.read(chosen.reshape(len(chosen), -1)).reshape(*chosen.shape, -1)
        return softmax.including(tile, vectors, is_chosen).output

    tiles: Array = lax.map(attend_tile, jnp.arange(0, count, size))
    return tiles.swapaxes(0, 1).reshape(queries.shape)


def choose_rows(index: Index, visible: Array, tiling: Tiling) -> tuple[Array, Array]:
    """The best of each query's first `visible [B, T]` rows, as `[B, T, K]`, and which are real.

    `lax.top_k` prefers the first of equal scores, and the best so far come before each block. So
    the earlier row wins a tie, wherever blocks end.
    """

    def merge(best: tuple[Array, Array], indices: Array, keys: Array) -> tuple[Array, Array]:
        best_scores, best_indices = best
        products = einsum("bthd,bsd->bths", index.queries.astype(keys.dtype), keys)
        scores = (jnp.maximum(products, 0) * index.head_weights[..., None]).sum(2)
        scores = jnp.where(scores == 0, 0, scores)  # `top_k` would rank -0.0 lower
        scores = jnp.where(indices < visible[..., None], scores, -jnp.inf)
        scores, places = lax.top_k(jnp.concatenate([best_scores, scores], -1), shape[-1])
        earlier = jnp.take_along_axis(best_indices, places, axis=-1, mode="clip")
        return scores, jnp.where(places < shape[-1], earlier, indices[0] + places - shape[-1])

    shape = (*visible.shape, min(index.top_k, index.keys.capacity))
    none = (jnp.full(shape, -jnp.inf), jnp.zeros(shape, jnp.int32))
    scores, chosen = _fold_blocks(merge, none, index.keys, index.queries, tiling)
    return chosen, scores > -jnp.inf


def _in_window(positions: Array, window: int) -> Array:
    """`[B, T, window + T]`: which of a tile's recent tokens each of its queries sees."""
    key_positions = positions[:, :1, None] - window + jnp.arange(window + positions.shape[1])
    distance = positions[..., None] - key_positions
    return (key_positions >= 0) & (distance >= 0) & (distance < window)


def _include_all(
    softmax: _Softmax, queries: Array, rows: CompressedRows, visible: Array, tiling: Tiling
) -> _Softmax:
    def include(softmax: _Softmax, indices: Array, vectors: Array) -> _Softmax:
        return softmax.including(queries, vectors, indices < visible[..., None])

    return _fold_blocks(include, softmax, rows, queries, tiling)


def _fold_blocks(
    fold: Callable[[Carry, Array, Array], Carry],
    carry: Carry,
    rows: CompressedRows,
    queries: Array,
    tiling: Tiling,
) -> Carry:
    """Give `fold` each block's indices `[S]` and its rows `[B, S, dim]`, in order."""
    sequences, count, heads, _ = queries.shape
    bytes_per_index = sequences * (rows.row_bytes + count * heads * _SCORE_BYTES)
    fitting = max(tiling.block_bytes // bytes_per_index, 1)
    size = min(1 << (fitting.bit_length() - 1), rows.capacity)

    def fold_block(block: Array, carry: Carry) -> Carry:
        indices = block * size + jnp.arange(size)
        return fold(carry, indices, rows.read(jnp.broadcast_to(indices, (sequences, size))))

    live: Array | int = rows.capacity if tiling.whole_table else rows.counts.max()
    folded: Carry = lax.fori_loop(0, (live + size - 1) // size, fold_block, carry)
    return folded
