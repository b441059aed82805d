"""Reads a matrix in one of MLX's formats into a form that the kernels read. No weight is rounded.

stored                held, as `Packing.widened` says
affine, 1 to 4 bits   4-bit integers
affine, 5 to 8 bits   8-bit integers
mxfp4                 as stored
nvfp4, mxfp8          FP8
"""

import math
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from twinkv_common.model.formats import AFFINE, FP8, MXFP4, NVFP4
from twinkv_common.model.quantization import Packing
from twinkv_common.model.stored_tensors import Source, StoredTensors
from twinkv_common.model.stored_weights import outer_scale

from .files import read_tensor
from .packed import E2M1, Fp4, Fp8, Packed

_E2M1_AS_FP8 = E2M1.astype(jnp.float8_e4m3fn).view(np.uint8)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MlxMatrix:
    """A whole matrix on the host. Its words are as stored, and its factors as they are held."""

    packing: Packing = field(metadata={"static": True})
    words: np.ndarray
    factors: tuple[np.ndarray, ...]  # the scales, and then the biases if it is held as integers
    dtype: str = field(metadata={"static": True})  # the model's

    def held(self, values: Array, *factors: Array) -> Packed | Fp8 | Fp4:
        """From the widened words and the factors, once they are on the devices."""
        widened = self.packing.widened
        if widened.format == MXFP4:
            [scales] = factors
            return Fp4(values, scales, dtype=self.dtype)
        if widened.format == FP8:
            [scales] = factors
            return Fp8(values, scales, dtype=self.dtype)
        scales, biases = factors
        return Packed(values, scales, biases, bits=widened.bits)


def read_mlx(files: StoredTensors, source: Source, packing: Packing, dtype: str) -> MlxMatrix:
    words = read_tensor(files[source.name])
    return MlxMatrix(packing, words, _factors(files, source, packing, dtype), dtype)


def _factors(
    files: StoredTensors, source: Source, packing: Packing, dtype: str
) -> tuple[np.ndarray, ...]:
    module = source.module
    scales = read_tensor(files[f"{module}.scales"])
    if packing.format == AFFINE:
        biases = read_tensor(files[f"{module}.biases"])
        files.check_shape(f"{module}.biases", biases.shape, scales.shape)
        return scales.astype(dtype), biases.astype(dtype)
    if packing.format == NVFP4:
        return (_nvfp4_scales(files, source, scales),)
    if packing.format == MXFP4:
        return (scales,)
    return (scales.view(jnp.float8_e8m0fnu).astype(np.float32),)


def _nvfp4_scales(files: StoredTensors, source: Source, stored: np.ndarray) -> np.ndarray:
    scales: np.ndarray = stored.view(jnp.float8_e4m3fn).astype(np.float32)
    outer = outer_scale(files, source)
    if outer:
        factors = read_tensor(files[outer.name]).astype(np.float32)
        scales *= factors.reshape(*source.shape[:-2], 1, 1) / outer.divisor
    return scales


def widen(words: Array, packing: Packing) -> Array:
    """The stored words as `Packed.words`, `Fp4.words` or `Fp8.values`."""
    widened = packing.widened
    if widened.bits != packing.bits:
        words = _spread(words, packing)
    if widened.format == FP8:
        values = lax.bitcast_convert_type(words, jnp.float8_e4m3fn)
        return values.reshape(*words.shape[:-1], -1)
    return words


@partial(jax.jit, static_argnames="packing")
def _spread(words: Array, packing: Packing) -> Array:
    """Gives each level more bits. This is unrolled, so that XLA makes no unpacked copy."""
    bits, held_bits = packing.bits, packing.widened.bits
    levels_per_block = 32 // math.gcd(32, bits)  # the fewest that fill whole words
    blocks = words.reshape(*words.shape[:-1], -1, levels_per_block * bits // 32)
    held = [jnp.uint32(0)] * (levels_per_block * held_bits // 32)
    for position in range(levels_per_block):
        word, shift = divmod(position * bits, 32)
        level = blocks[..., word] >> shift
        if shift + bits > 32:
            level |= blocks[..., word + 1] << (32 - shift)
        level &= 2**bits - 1
        if packing.format == NVFP4:
            level = jnp.asarray(_E2M1_AS_FP8, jnp.uint32)[level]
        word, shift = divmod(position * held_bits, 32)
        held[word] |= level << shift
    return jnp.stack(held, -1).reshape(*words.shape[:-1], -1)
