"""Matrices that stay packed, and are unpacked only inside a step."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from twinkv_common.model.formats import AFFINE, FP8, MXFP4
from twinkv_common.model.quantization import Packing

_E2M1_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
E2M1 = np.concatenate([_E2M1_MAGNITUDES, -_E2M1_MAGNITUDES])  # by its four bits
_E8M0_ONE = 127


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A weight is its group's scale times an integer level, plus its group's bias."""

    words: Array  # [out, in * bits / 32], the first level in the lowest bits
    scales: Array  # [out, in / group]
    biases: Array
    bits: int = field(metadata={"static": True})
    # The model's type, if the scales are wider than that.
    dtype: str | None = field(default=None, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fp8:
    """A weight is its group's scale times an 8-bit float. A group may be a whole row."""

    values: Array  # [out, in], in float8_e4m3fn
    scales: Array  # [out, in / group], in float32
    dtype: str = field(default="bfloat16", metadata={"static": True})  # the model's type


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fp4:
    """MXFP4: a weight is its group's power of two times a 4-bit float, an E2M1."""

    words: Array  # [out, in / 8], the first float in the lowest bits
    scales: Array  # [out, in / 32], in uint8: s stands for 2 ** (s - 127)
    dtype: str = field(default="bfloat16", metadata={"static": True})  # the model's type


Matrix = Array | Packed | Fp8 | Fp4
Tensors = dict[str, Any]  # by name, a `Matrix` or a vector


def unpack(matrix: Matrix) -> Array:
    """The plain matrix, in float32 if it was packed."""
    if isinstance(matrix, Fp8):
        groups = matrix.values.reshape(*matrix.scales.shape, -1).astype(jnp.float32)
        return jnp.reshape(groups * matrix.scales[..., None], matrix.values.shape)
    if isinstance(matrix, Fp4):
        codes = (matrix.words[..., None] >> _shifts(4)) & 15
        groups = jnp.asarray(E2M1)[codes].reshape(*matrix.scales.shape, -1)
        weights = groups * _powers_of_two(matrix.scales)[..., None]
        return jnp.reshape(weights, (*weights.shape[:-2], -1))
    if not isinstance(matrix, Packed):
        return matrix
    levels = (matrix.words[..., None] >> _shifts(matrix.bits)) & (2**matrix.bits - 1)
    groups = levels.reshape(*matrix.scales.shape, -1).astype(jnp.float32)
    weights = groups * matrix.scales[..., None] + matrix.biases[..., None]
    return jnp.reshape(weights, (*weights.shape[:-2], -1))


def product_type(matrix: Matrix) -> np.dtype[Any]:
    """The type of the activations that multiply a matrix, which is the model's."""
    if isinstance(matrix, Packed):
        return np.dtype(matrix.dtype or matrix.scales.dtype)
    return np.dtype(matrix.dtype)


def select(matrix: Matrix, index: Array) -> Matrix:
    """Index the first axis, which picks rows of a matrix or one of a stack, without unpacking."""
    selected: Matrix = jax.tree.map(lambda part: part[index], matrix)
    return selected


def row_count(matrix: Matrix) -> int:
    if isinstance(matrix, Packed | Fp8 | Fp4):
        return len(matrix.scales)
    return len(matrix)


@partial(jax.jit, static_argnames="packing")
def pack(weight: Array, packing: Packing) -> Packed | Fp8 | Fp4:
    """A matrix as the engine holds one of this packing."""
    packing = packing.widened
    if packing.format == MXFP4:
        return _pack_fp4(weight, packing)
    if packing.format == FP8:
        return _pack_fp8(weight, packing)
    return _pack_affine(weight, packing)


def _pack_fp4(weight: Array, packing: Packing) -> Fp4:
    groups = _grouped(weight, packing)
    exponents = jnp.ceil(jnp.log2(jnp.abs(groups).max(-1) / _E2M1_MAGNITUDES[-1]))
    scales = jnp.clip(exponents + _E8M0_ONE, 1, 254).astype(jnp.uint8)
    values = groups / _powers_of_two(scales)[..., None]
    codes = jnp.where(values < 0, jnp.uint32(8), jnp.uint32(0))
    for midpoint in (_E2M1_MAGNITUDES[:-1] + _E2M1_MAGNITUDES[1:]) / 2:
        codes += jnp.abs(values) > midpoint
    words = (codes.reshape(*weight.shape[:-1], -1, 8) << _shifts(4)).sum(-1)
    return Fp4(words, scales, dtype=weight.dtype.name)


def _powers_of_two(scales: Array) -> Array:
    """An E8M0 is a float32's exponent."""
    return jax.lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)


def _pack_fp8(weight: Array, packing: Packing) -> Fp8:
    groups = _grouped(weight, packing)
    largest = float(jnp.finfo(jnp.float8_e4m3fn).max)  # type: ignore[no-untyped-call]
    scales = jnp.maximum(jnp.abs(groups).max(-1) / largest, 1e-12)
    values = (groups / scales[..., None]).astype(jnp.float8_e4m3fn)
    return Fp8(values.reshape(weight.shape), scales, dtype=weight.dtype.name)


def _pack_affine(weight: Array, packing: Packing) -> Packed:
    """Choose the levels that MLX does, so that both engines serve the same model."""
    top_level = 2**packing.bits - 1
    groups = _grouped(weight, packing)
    low = groups.min(-1, keepdims=True)
    high = groups.max(-1, keepdims=True)

    # Level 0 is the weight of the largest magnitude.
    starts_low = -low > high
    bias = jnp.where(starts_low, low, high)
    scale = jnp.maximum(_divide(high - low, top_level), 1e-7)
    scale = jnp.where(starts_low, scale, -scale)
    # The scale is then adjusted so that zero is a level too.
    levels_to_zero = jnp.round(_divide(bias, scale))
    scale = jnp.where(levels_to_zero != 0, _divide(bias, levels_to_zero), scale)
    bias = jnp.where(levels_to_zero != 0, bias, 0)

    levels = jnp.clip(jnp.round(_divide(groups - bias, scale)), 0, top_level).astype(jnp.uint32)
    shifts = _shifts(packing.bits)
    wide_scales = packing.format != AFFINE
    scale_type = jnp.float32 if wide_scales else weight.dtype
    return Packed(
        words=(levels.reshape(*weight.shape[:-1], -1, len(shifts)) << shifts).sum(-1),
        scales=scale[..., 0].astype(scale_type),
        biases=bias[..., 0].astype(scale_type),
        bits=packing.bits,
        dtype=weight.dtype.name if wide_scales else None,
    )


def _grouped(weight: Array, packing: Packing) -> Array:
    *outputs, inputs = weight.shape
    return weight.astype(jnp.float32).reshape(*outputs, -1, packing.group_size(inputs))


def _shifts(bits: int) -> Array:
    """Where each level starts in its word."""
    return jnp.arange(0, 32, bits, dtype=jnp.uint32)


def _divide(dividend: Array, divisor: Array | int) -> Array:
    """XLA would multiply by the reciprocal of a shared divisor, which rounds ties differently.

    The `where` changes no result, and hides from XLA that the divisor is shared.
    """
    return dividend / jnp.where(jnp.isnan(dividend), dividend, divisor)
