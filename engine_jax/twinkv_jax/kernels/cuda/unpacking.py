"""Unpacks a panel of weights from shared memory into registers."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...weights.packed import Fp4, Fp8, Matrix, Packed
from .panels import PanelRegisters, Ref

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_FLOAT16_SHIFT = 14  # float16's exponent bias, less that of an E2M1


class Parts(NamedTuple):
    """A matrix of any form, as a kernel takes it."""

    values: Array  # [..., out, in], or the words that hold them
    factors: tuple[Array, ...]  # [..., out, groups]: the scales and then the biases, if it has them


class Form(NamedTuple):
    """Matrices of the same form can share a kernel."""

    outputs: int
    inputs: int
    bits: int
    group: int  # the weights that share a scale


def parts_of(matrix: Matrix) -> Parts:
    if isinstance(matrix, Packed):
        return Parts(matrix.words, (matrix.scales, matrix.biases))
    if isinstance(matrix, Fp4):
        return Parts(matrix.words, (matrix.scales,))
    if isinstance(matrix, Fp8):
        return Parts(matrix.values, (matrix.scales,))
    return Parts(matrix, ())


def form_of(matrix: Matrix) -> Form:
    values, factors = parts_of(matrix)
    *_, outputs, columns = values.shape
    column_bits = 8 * values.dtype.itemsize
    bits = column_bits
    if isinstance(matrix, Packed):
        bits = matrix.bits
    elif isinstance(matrix, Fp4):
        bits = 4
    inputs = columns * column_bits // bits
    groups = factors[0].shape[-1] if factors else 1
    return Form(outputs=outputs, inputs=inputs, bits=bits, group=inputs // groups)


def unpack_panel(
    registers: PanelRegisters, values: Ref, columns: slice, factors: list[Array], bits: int
) -> Array | Ref:
    """WGMMA's left operand, from columns of one group. A plain panel stays where it is."""
    if not factors:
        return values.at[:, columns]
    if factors[0].dtype == jnp.uint8:
        return _unpack_fp4(registers, values, columns, factors[0])
    if values.dtype == jnp.uint32:
        weights = _levels(registers, values, columns, bits)
    else:
        weights = registers.load_part(values, columns).astype(jnp.float32)
    scales, *biases = [
        lax.broadcast_in_dim(factor.astype(jnp.float32), weights.shape, (0,)) for factor in factors
    ]
    weights *= scales
    if biases:
        weights += biases[0]
    return weights.astype(jnp.bfloat16)


def _unpack_fp4(registers: PanelRegisters, words: Ref, columns: slice, scales: Array) -> Array:
    """Hopper has no 4-bit floats, so each one's bits move to their places in a float16.

    From the top of a word, a signed shift leaves its sign in bit 15, and the rest in bits 9 to 11.
    """
    repeated = registers.load_repeated(words, columns, 8)
    column = registers.column_numbers(repeated.shape[1])
    at_top = (repeated << (28 - (column & 7) * 4)).astype(jnp.int32)
    halves = ((at_top >> 19) & 0x8E00).astype(jnp.uint16)
    floats = lax.bitcast_convert_type(halves, jnp.float16).astype(jnp.float32)

    powers = _as_float((scales.astype(jnp.uint32) + _FLOAT16_SHIFT) << _MANTISSA_BITS)
    return (floats * lax.broadcast_in_dim(powers, floats.shape, (0,))).astype(jnp.bfloat16)


def _levels(registers: PanelRegisters, words: Ref, columns: slice, bits: int) -> Array:
    """A GPU is slow to convert integers, so each level becomes part of a float's mantissa.

    The exponent is the one at which the level's lowest bit counts for 1. A thread holds two
    neighbouring levels, which share one shift.
    """
    per_word = 32 // bits
    repeated = registers.load_repeated(words, columns, per_word)
    column = registers.column_numbers(repeated.shape[1])
    pairs = repeated >> ((column & (per_word - 2)) * bits)
    place = (column & 1) * bits
    mask = (column & 1) * ((2**bits - 1) ** 2) + (2**bits - 1)
    exponent = (_EXPONENT_BIAS + _MANTISSA_BITS - place) << _MANTISSA_BITS
    return _as_float((pairs & mask) | exponent) - _as_float(exponent)


def _as_float(pattern: Array) -> Array:
    return lax.bitcast_convert_type(pattern, jnp.float32)
