"""Sinkhorn's method, which makes a small matrix's rows and columns each add up to about 1."""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

# XLA may fuse all the rounds into the kernel that reads their result. A fused sum is computed again
# for each entry that needs it, so the work could grow exponentially with the rounds.
_FUSED_ROUNDS = 2


@partial(jax.jit, static_argnames=("rounds", "eps"))
def sinkhorn(logits: Array, rounds: int, eps: float) -> Array:
    """For each matrix of `logits [tokens, n, n]`, as `HyperConnection` defines it.

    A loop would cut a GPU's command buffer, but a CPU compiles one several times faster.
    """
    balanced: Array = lax.platform_dependent(
        logits,
        cpu=partial(looped, rounds=rounds, eps=eps),
        default=partial(unrolled, rounds=rounds, eps=eps),
    )
    return balanced


def looped(logits: Array, rounds: int, eps: float) -> Array:
    first = _first_round(logits, eps)
    last: Array = lax.fori_loop(1, rounds, lambda _, matrices: _round(matrices, eps), first)
    return last


def unrolled(logits: Array, rounds: int, eps: float) -> Array:
    barrier: Callable[[Array], Array] = lax.optimization_barrier
    matrices = _first_round(logits, eps)
    for index in range(1, rounds):
        if index % _FUSED_ROUNDS == 0:
            matrices = barrier(matrices)
        matrices = _round(matrices, eps)
    return barrier(matrices)


def _first_round(logits: Array, eps: float) -> Array:
    return _normalized(jax.nn.softmax(logits) + eps, -2, eps)


def _round(matrices: Array, eps: float) -> Array:
    return _normalized(_normalized(matrices, -1, eps), -2, eps)


def _normalized(matrices: Array, axis: int, eps: float) -> Array:
    # XLA would give each reduction a kernel of its own, but it fuses sums of slices.
    return matrices / (reduce(jnp.add, jnp.split(matrices, matrices.shape[axis], axis)) + eps)
