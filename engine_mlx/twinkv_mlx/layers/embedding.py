"""A table with a vector for each token, of which each rank holds one run of the vocabulary."""

import mlx.core as mx

from ..parallel import Group
from ..weights.modules import TypedEmbedding


def embed(table: TypedEmbedding, tokens: mx.array, own_vocab: int, group: Group) -> mx.array:
    """`[1, tokens, width]`, on every rank."""
    if group.tp_size == 1:
        return table(tokens[None])
    is_own = mx.equal(tokens // own_vocab, group.rank)[:, None]
    return group.all_reduce(mx.where(is_own, table(tokens[None] % own_vocab), 0))
