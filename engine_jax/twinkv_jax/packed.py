"""Matrices that stay in MLX's affine format, and are unpacked only inside a step."""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from twinkv_common.model.quantization import Packing


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    words: Array  # [out, in * bits / 32], the first weight in the lowest bits
    scales: Array  # [out, in / group]
    biases: Array
    bits: int = field(metadata={"static": True})


Matrix = Array | Packed


def unpack(matrix: Matrix) -> Array:
    """In float32 if it was packed."""
    if not isinstance(matrix, Packed):
        return matrix
    shifts = jnp.arange(0, 32, matrix.bits, dtype=jnp.uint32)
    levels = (matrix.words[..., None] >> shifts) & (2**matrix.bits - 1)
    groups = levels.reshape(*matrix.scales.shape, -1).astype(jnp.float32)
    weights = groups * matrix.scales[..., None] + matrix.biases[..., None]
    return jnp.reshape(weights, (*weights.shape[:-2], -1))


def take_rows(matrix: Matrix, rows: Array) -> Array:
    return unpack(jax.tree.map(lambda part: part[rows], matrix)).astype(jnp.float32)


@partial(jax.jit, static_argnames="packing")
def pack(weight: Array, packing: Packing) -> Packed:
    """Chooses the levels that MLX does, so that both engines serve the same model."""
    top = 2**packing.bits - 1
    groups = weight.astype(jnp.float32).reshape(*weight.shape[:-1], -1, packing.group)
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    # Level 0 is the weight of the largest size, and the step is bent so that zero is a level too.
    bias = jnp.where(-low > high, low, high)
    step = jnp.maximum(_divide(high - low, top), 1e-7) * jnp.where(-low > high, 1, -1)
    to_zero = jnp.round(_divide(bias, step))
    step, bias = jnp.where(to_zero, _divide(bias, to_zero), step), jnp.where(to_zero, bias, 0)
    levels = jnp.clip(jnp.round(_divide(groups - bias, step)), 0, top).astype(jnp.uint32)
    shifts = jnp.arange(0, 32, packing.bits, dtype=jnp.uint32)
    words = (levels.reshape(*weight.shape[:-1], -1, len(shifts)) << shifts).sum(-1)
    scales, biases = (part[..., 0].astype(weight.dtype) for part in (step, bias))
    return Packed(words, scales, biases, packing.bits)


def _divide(a: Array, b: Array | int) -> Array:
    """XLA would multiply by the reciprocal of a shared divisor, which rounds ties differently."""
    return a / jnp.where(jnp.isnan(a), a, b)
