"""RMS normalisation."""

from jax import Array, lax

from twinkv_common.model.layers import Norm

from ..weights.packed import Tensors


def rms_norm(x: Array, weight: Array | float, eps: float) -> Array:
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def apply_norm(norm: Norm | None, weights: Tensors, x: Array) -> Array:
    """Apply a declared norm. Where a layer declares none, `x` stays as it is."""
    if norm is None:
        return x
    return rms_norm(x, weights[norm.weight_name] if norm.weighted else 1.0, norm.eps)
