"""Chooses the compressed rows that each query attends to."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from twinkv_common.model import layers as declared

from ..cache.sequence import KvBuffer
from ..weights.modules import Weights
from . import tiled_attention
from .compressor import Compressor
from .query_tiles import QueryTile, side_by_side
from .rope import Rotary


class IndexQueries(NamedTuple):
    """Each is `[sequences, tokens, channels]`."""

    queries: mx.array
    costs: mx.array  # each head's weight, negated, since MLX sorts upwards


def most_products() -> int:
    """Of heads and keys at once. They are held in the model's type and then in float32."""
    return tiled_attention.TILE_VALUES // 2


class Indexer:
    """A head's product with a key is rounded to the model's type, and the sum is in float32.

    MLX has no product that is wider than its inputs, and wider keys would be a copy of the context.
    """

    def __init__(self, spec: declared.CompressedAttention, weights: Weights, layer: int) -> None:
        assert spec.indexer and spec.index_compressor
        self._spec = spec.indexer
        self._rotary = Rotary(spec.rope, spec.indexer.head_dim)
        self.compressor = Compressor(spec.index_compressor, weights, layer, self._rotary)
        own = weights.under(spec.indexer_name)
        self._q_b_proj = own.linear("q_b_proj")
        self._weights_proj = own.linear("scorer.weights_proj")

    def project(self, x: mx.array, low_rank: mx.array, positions: mx.array) -> IndexQueries:
        """For a step's packed tokens. The declared scale is left out, as it changes no order."""
        count = x.shape[1]
        queries = self._q_b_proj(low_rank).reshape(count, self._spec.heads, 1, -1)
        queries = self._rotary.rotate(queries, positions).reshape(1, count, -1)
        return IndexQueries(queries, -self._weights_proj(x).astype(mx.float32))

    def choose(
        self, tile: QueryTile, index: IndexQueries, kvs: Sequence[KvBuffer], newest_keys: mx.array
    ) -> mx.array:
        """`[queries, 1, top_k]` rows. A query that sees fewer also gets some that it does not."""
        spec = self._spec
        queries = index.queries.reshape(len(kvs), -1, spec.head_dim)
        weights = index.costs.reshape(-1, 1, spec.heads)
        costs = self._stored_costs(tile, queries, weights, kvs)
        rows = mx.arange(tile.most_seen)
        costs = mx.where(rows == tile.newest, _costs(queries, weights, newest_keys), costs)
        costs = mx.where(rows < tile.seen, costs, mx.inf)
        # This sort is stable, so the earlier of equal rows wins. Metal's partition is a sort too.
        return mx.argsort(costs, axis=-1)[..., : spec.top_k].astype(mx.int32)

    def _stored_costs(
        self, tile: QueryTile, queries: mx.array, weights: mx.array, kvs: Sequence[KvBuffer]
    ) -> mx.array:
        most_rows = max(most_products() // queries.shape[1], 1)
        # Left alone, MLX would start all the pieces at once.
        takes_turns = sum(tile.stored_counts) > most_rows
        previous: mx.array | None = None
        all_costs = []
        for kv, count, own_queries, own_weights in zip(
            kvs,
            tile.stored_counts,
            mx.split(queries, len(kvs)),
            mx.split(weights, len(kvs)),
            strict=True,
        ):
            pieces = []
            for keys in self.compressor.rows.pieces(kv, count, most_rows):
                if takes_turns and previous is not None:
                    keys = mx.depends(keys, previous)
                previous = _costs(own_queries, own_weights, keys)
                pieces.append(previous)
            pieces = pieces or [mx.zeros((len(tile.span), 1, 1))]
            all_costs.append(side_by_side(pieces, tile.most_seen))
        return mx.concatenate(all_costs)


def _costs(queries: mx.array, weights: mx.array, keys: mx.array) -> mx.array:
    products = _wide_relu(queries @ keys.swapaxes(1, 2))
    return weights @ products.reshape(len(weights), -1, keys.shape[1])


@partial(mx.compile, shapeless=True)
def _wide_relu(x: mx.array) -> mx.array:
    return mx.maximum(x.astype(mx.float32), 0)
