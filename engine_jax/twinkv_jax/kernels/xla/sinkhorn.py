"""Sinkhorn's method, which makes a small matrix's rows and columns each add up to about 1."""

import jax
from jax import Array, lax


def sinkhorn(logits: Array, rounds: int, eps: float, *, unroll: bool) -> Array:
    """For each matrix of `logits [tokens, n, n]`, as `HyperConnection` defines it."""

    def normalized(matrices: Array, axis: int) -> Array:
        return matrices / (matrices.sum(axis, keepdims=True) + eps)

    def one_round(_: Array, matrices: Array) -> Array:
        return normalized(normalized(matrices, -1), -2)

    first = normalized(jax.nn.softmax(logits) + eps, -2)
    last: Array = lax.fori_loop(1, rounds, one_round, first, unroll=unroll)
    return last
