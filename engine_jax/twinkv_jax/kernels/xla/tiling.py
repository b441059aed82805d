"""Walks queries in tiles and compressed rows in blocks, so that no context needs more memory."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from ...cache.compressed_rows import CompressedRows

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


class Tile(NamedTuple):
    """Some neighbouring tokens of each batch row."""

    first: Array
    size: int

    def of(self, array: Array) -> Array:
        """Its part of `array [B, T, ...]`."""
        return lax.dynamic_slice_in_dim(array, self.first, self.size, axis=1)


def map_tiles(compute: Callable[[Tile], Array], count: int, tiling: Tiling) -> Array:
    """`[B, count, ...]`, from each tile's `[B, size, ...]`."""
    size = count if count <= tiling.queries else math.gcd(count, tiling.queries)
    tiles: Array = lax.map(lambda first: compute(Tile(first, size)), jnp.arange(0, count, size))
    return tiles.swapaxes(0, 1).reshape(tiles.shape[1], count, *tiles.shape[3:])


def fold_blocks(
    fold: Callable[[Carry, Array, Array], Carry],
    carry: Carry,
    rows: CompressedRows,
    queries: Array,
    tiling: Tiling,
) -> Carry:
    """Give `fold` each block's indices `[S]` and its rows `[B, S, dim]`, in order.

    A block leaves room for its scores against `queries [B, T, heads, dim]`.
    """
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
