"""Hyper-connections. A token's streams lie end to end, as `[B, T, streams * width]`."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from twinkv_common.model.layers import HyperConnection, HyperHead

from ..kernels import Kernels
from ..weights.packed import Tensors


def branch(
    spec: HyperConnection | None, kernels: Kernels, weights: Tensors, x: Array
) -> tuple[Array, Callable[[Array], Array]]:
    """The input of a layer's part, and the function that takes its output to the next `x`."""
    if spec is None:
        return x, partial(jnp.add, x)
    n = spec.streams
    projected = _project(kernels, x, weights[f"{spec.name}.fn"], spec.norm_eps)
    scale = weights[f"{spec.name}.scale"]
    # Each part is scaled alone, as XLA's Triton emitter fails on the three scales joined.
    parts = jnp.split(projected, [n, 2 * n], -1)
    bases = jnp.split(weights[f"{spec.name}.base"], [n, 2 * n])
    pre, post, comb = (parts[k] * scale[k] + bases[k] for k in range(3))
    comb = kernels.sinkhorn(comb.reshape(-1, n, n), spec.rounds, spec.eps)
    comb = comb.reshape(*x.shape[:-1], n, n)

    def merge(output: Array) -> Array:
        merged = 2 * jax.nn.sigmoid(post)[..., None] * output[..., None, :]
        for index, stream in enumerate(jnp.split(x, n, -1)):
            merged += comb[..., index, :, None] * stream[..., None, :]
        # XLA would copy this sum into each of its users, layer upon layer, and compile for minutes.
        barrier: Callable[[Array], Array] = lax.optimization_barrier
        return barrier(merged.reshape(x.shape))

    return _weighted_sum(jax.nn.sigmoid(pre) + spec.eps, x), merge


def collapse(spec: HyperHead | None, kernels: Kernels, weights: Tensors, x: Array) -> Array:
    """One vector for each token. A model with one stream has no head, and `x` stays as it is."""
    if spec is None:
        return x
    projected = _project(kernels, x, weights[f"{spec.name}.hc_fn"], spec.norm_eps)
    gates = projected * weights[f"{spec.name}.hc_scale"] + weights[f"{spec.name}.hc_base"]
    return _weighted_sum(jax.nn.sigmoid(gates) + spec.eps, x)


def _project(kernels: Kernels, x: Array, matrix: Array, eps: float) -> Array:
    """The norm's factor comes after the product, so that no normed copy of `x` is written."""
    return kernels.matmul(x, matrix) * lax.rsqrt((x * x).mean(-1, keepdims=True) + eps)


def _weighted_sum(gates: Array, x: Array) -> Array:
    streams = x.reshape(*gates.shape, -1)
    return (gates[..., None] * streams).sum(-2)
