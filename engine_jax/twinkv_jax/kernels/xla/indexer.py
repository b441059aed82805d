"""The indexer's choice of compressed rows, by a running top-k over blocks of their keys."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...cache.compressed_rows import CompressedRows
from ...cache.pool import float_type
from ...mesh import AXIS
from .einsum import einsum
from .tiling import Tile, Tiling, fold_blocks, map_tiles

NO_ROW = -1  # fills the choice of a query that sees too few rows

_FEWEST_SPLIT_QUERIES = 64  # fewer are not worth an exchange between the ranks


class IndexQueries(NamedTuple):
    heads: Array  # [B, T, heads, dim]
    head_weights: Array  # [B, T, heads], scaled
    positions: Array  # [B, T]

    def within(self, tile: Tile) -> "IndexQueries":
        return IndexQueries(*map(tile.of, self))


def choose_rows(
    queries: IndexQueries, keys: CompressedRows, *, top_k: int, tiling: Tiling, sharded: bool
) -> Array:
    """Each query's best rows, as `[B, T, K]`.

    Every rank has the whole indexer, whose scores are most of a chunk's work at a long context. So
    each rank chooses for its share of a chunk's queries.
    """

    def choose_for(share: IndexQueries) -> Array:
        count = share.positions.shape[1]
        return map_tiles(lambda tile: _best(share.within(tile), keys, top_k, tiling), count, tiling)

    queries = queries._replace(heads=queries.heads.astype(float_type(keys.last)))
    count = queries.positions.shape[1]
    if not sharded or count < _FEWEST_SPLIT_QUERIES or count % lax.axis_size(AXIS):
        return choose_for(queries)
    size = count // lax.axis_size(AXIS)
    chosen = choose_for(queries.within(Tile(lax.axis_index(AXIS) * size, size)))
    gathered: Array = lax.all_gather(chosen, AXIS, axis=1, tiled=True)
    return gathered


def _best(queries: IndexQueries, keys: CompressedRows, top_k: int, tiling: Tiling) -> Array:
    """`lax.top_k` prefers the first of equal scores, and the best so far come before each block.

    So the earlier row wins a tie, wherever blocks end.
    """
    top_k = min(top_k, keys.capacity)
    visible = keys.visible_from(queries.positions)

    def merge(best: tuple[Array, Array], indices: Array, block: Array) -> tuple[Array, Array]:
        best_scores, best_indices = best
        # The heads come last, or XLA would transpose all the products to sum them.
        products = einsum("bsd,bthd->bsth", block, queries.heads)
        scores = (jnp.maximum(products, 0) * queries.head_weights[:, None]).sum(-1).swapaxes(1, 2)
        scores = jnp.where(indices < visible, scores, -jnp.inf)
        scores, places = lax.top_k(jnp.concatenate([best_scores, scores], -1), top_k)
        earlier = jnp.take_along_axis(best_indices, places, axis=-1, mode="clip")
        return scores, jnp.where(places < top_k, earlier, indices[0] + places - top_k)

    shape = (*queries.positions.shape, top_k)
    none = (jnp.full(shape, -jnp.inf), jnp.zeros(shape, jnp.int32))
    scores, chosen = fold_blocks(merge, none, keys, queries.heads, tiling)
    return jnp.where(scores > -jnp.inf, chosen, NO_ROW)
