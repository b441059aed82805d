"""Sinkhorn's method, which makes a small matrix's rows and columns each add up to about 1."""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

# XLA would fuse all the rounds into the kernel that reads their result. A fused sum is computed
# again for each entry that needs it, so the work would grow exponentially with the rounds.
_FUSED_ROUNDS = 2


def sinkhorn(logits: Array, rounds: int, eps: float, *, unroll: bool) -> Array:
    """For each matrix of `logits [tokens, n, n]`, as `HyperConnection` defines it.

    A GPU must `unroll` the rounds, since a loop would cut its command buffer.
    """

    def normalized(matrices: Array, axis: int) -> Array:
        # XLA would give each reduction a kernel of its own, but it fuses sums of slices.
        return matrices / (reduce(jnp.add, jnp.split(matrices, logits.shape[-1], axis)) + eps)

    def one_round(_: Array | int, matrices: Array) -> Array:
        return normalized(normalized(matrices, -1), -2)

    matrices = normalized(jax.nn.softmax(logits) + eps, -2)
    if not unroll:
        last: Array = lax.fori_loop(1, rounds, one_round, matrices)
        return last
    barrier: Callable[[Array], Array] = lax.optimization_barrier
    for index in range(1, rounds):
        if index % _FUSED_ROUNDS == 0:
            matrices = barrier(matrices)
        matrices = one_round(index, matrices)
    return barrier(matrices)
