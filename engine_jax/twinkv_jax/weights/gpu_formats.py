"""Reads a matrix in FP8, AWQ, GPTQ or compressed-tensors into the form that the engine holds.

No weight is rounded again. These are the stored tensors of a matrix `[out, in]`, where a word has n
levels, the first in its lowest bits. A stack of experts has one more axis in front.

    format              levels                      scales                      zero points
    FP8                 weight [out, in]            one for each block, for each row or for all
    AWQ                 qweight [in, out/n]         scales [groups, out]        [groups, out/n]
    GPTQ                qweight [in/n, out]         scales [groups, out]        [groups, out/n]
    compressed-tensors  weight_packed [out, in/n]   weight_scale [out, groups]  [out/n, groups]
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from twinkv_common.errors import StartupError
from twinkv_common.model import formats
from twinkv_common.model.formats import WHOLE_ROW, Format
from twinkv_common.model.quantization import Packing
from twinkv_common.model.quantization_config import FormatError
from twinkv_common.model.stored_tensors import Source, StoredTensors
from twinkv_common.model.stored_weights import fp8_scales

from .files import read_tensor
from .packed import Fp8, Packed

_SCALE_TYPES = ("float32", "bfloat16", "float16", "float8_e8m0fnu")
# Where each of eight neighbouring outputs starts in a word of AWQ, which has the even ones first.
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


@dataclass(frozen=True)
class _Stored:
    """The tensors of one matrix, or of one stack of experts."""

    files: StoredTensors
    module: str
    stack: tuple[int, ...]  # the number of experts, or nothing
    outputs: int
    inputs: int
    packing: Packing

    @property
    def group(self) -> int:
        return self.inputs if self.packing.group == WHOLE_ROW else self.packing.group

    @property
    def groups(self) -> int:
        """In a row. The last may be short."""
        return -(-self.inputs // self.group)

    def words_for(self, levels: int) -> int:
        return -(-levels * self.packing.bits // 32)

    def has(self, part: str) -> bool:
        return f"{self.module}.{part}" in self.files

    def read(self, part: str, *types: str) -> np.ndarray:
        name = f"{self.module}.{part}"
        tensor = read_tensor(self.files[name])
        if tensor.dtype.name not in types:
            raise StartupError(
                f"{self.files[name].name} is {tensor.dtype.name},"
                f" but config.json implies {types[0]}: get the model again"
            )
        return tensor

    def checked(self, part: str, tensor: np.ndarray, *shape: int) -> np.ndarray:
        self.files.check_shape(f"{self.module}.{part}", tensor.shape, (*self.stack, *shape))
        return tensor

    def words(self, part: str, *shape: int) -> np.ndarray:
        return self.checked(part, self.read(part, "int32"), *shape).view(np.uint32)

    def scales(self, part: str, *shape: int) -> np.ndarray:
        return self.checked(part, self.read(part, *_SCALE_TYPES), *shape)


class _Integers(NamedTuple):
    """A matrix whose weights are `scale * (level - zero)`."""

    words: ArrayLike  # [out, in/n], as in `Packed`
    scales: ArrayLike  # [out, groups]
    zeros: ArrayLike  # as the scales, or one for them all


def read_packed(
    files: StoredTensors, source: Source, packing: Packing, *, group: int, dtype: str
) -> Packed | Fp8:
    """A whole matrix in groups of `group`, each of which must lie inside a stored group.

    What needs repacking is left on the first device, and the rest is still on the host.
    """
    *stack, outputs, inputs = source.shape
    stored = _Stored(files, source.module, tuple(stack), outputs, inputs, packing)
    stored_groups = np.arange(0, inputs, group) // stored.group  # for each group that is held
    if packing.format == formats.FP8:
        return _read_fp8(files, source, packing, stored_groups, dtype)
    words, *per_group = _READERS[packing.format](stored)
    scales, biases = _scales_and_biases(*per_group, stored_groups)
    return Packed(cast(Array, words), scales, biases, bits=packing.bits, dtype=dtype)


def _read_fp8(
    files: StoredTensors, source: Source, packing: Packing, stored_groups: np.ndarray, dtype: str
) -> Fp8:
    found = fp8_scales(files, source, packing)
    scales = read_tensor(files[found.name]).astype(np.float32).reshape(found.grid)
    by_row = scales[..., stored_groups].repeat(found.rows, axis=-2)[..., : source.shape[-2], :]
    return Fp8(cast(Array, read_tensor(files[source.name])), cast(Array, by_row), dtype=dtype)


def _read_awq(stored: _Stored) -> _Integers:
    words = stored.words("qweight", stored.inputs, stored.words_for(stored.outputs))
    scales = stored.scales("scales", stored.groups, stored.outputs)
    zeros = stored.words("qzeros", stored.groups, stored.words_for(stored.outputs))
    return _Integers(
        words=_repack_awq(words, stored.outputs),
        scales=scales.swapaxes(-1, -2),
        zeros=_levels_by_output(zeros, _AWQ_SHIFTS, stored.outputs),
    )


def _read_gptq(stored: _Stored) -> _Integers:
    _refuse_act_order(stored, "g_idx")
    words = stored.words("qweight", stored.words_for(stored.inputs), stored.outputs)
    scales = stored.scales("scales", stored.groups, stored.outputs)
    zeros = stored.words("qzeros", stored.groups, stored.words_for(stored.outputs))
    shifts = tuple(range(0, 32, stored.packing.bits))
    if stored.packing.format == formats.GPTQ:
        # Version 1 stores each zero point less one. GPTQModel subtracts from the whole word, so a
        # zero point of 0 borrows from its neighbour, and only adding to the word undoes that.
        zeros = zeros + np.uint32(sum(1 << shift for shift in shifts))
    return _Integers(
        words=words.swapaxes(-1, -2),
        scales=scales.swapaxes(-1, -2),
        zeros=_levels_by_output(zeros, shifts, stored.outputs),
    )


def _read_compressed_tensors(stored: _Stored) -> _Integers:
    """Its levels and zero points are signed, and are raised by half their range to be packed."""
    _refuse_act_order(stored, "weight_g_idx")
    words = stored.words("weight_packed", stored.outputs, stored.words_for(stored.inputs))
    scales = stored.scales("weight_scale", stored.outputs, stored.groups)
    half_range = 2 ** (stored.packing.bits - 1)
    if not stored.packing.asymmetric:
        return _Integers(words, scales, zeros=half_range)
    part = "weight_zero_point"
    zeros = stored.read(part, "int32", "int8")
    if zeros.dtype == np.int8:  # early versions did not pack them
        stored.checked(part, zeros, stored.outputs, stored.groups)
        return _Integers(words, scales, zeros.astype(np.int16) + half_range)
    stored.checked(part, zeros, stored.words_for(stored.outputs), stored.groups)
    shifts = tuple(range(0, 32, stored.packing.bits))
    by_group = zeros.view(np.uint32).swapaxes(-1, -2)
    return _Integers(words, scales, _levels_by_output(by_group, shifts, stored.outputs))


_READERS: dict[Format, Callable[[_Stored], _Integers]] = {
    formats.AWQ: _read_awq,
    formats.GPTQ: _read_gptq,
    formats.GPTQ_V2: _read_gptq,
    formats.COMPRESSED_TENSORS: _read_compressed_tensors,
}


def _refuse_act_order(stored: _Stored, part: str) -> None:
    """`part` gives each input's group. A config may not admit that they are out of order."""
    if not stored.has(part):
        return
    groups = stored.checked(part, stored.read(part, "int32", "int64"), stored.inputs)
    if (groups != np.arange(stored.inputs) // stored.group).any():
        raise FormatError(f"{stored.packing.format.name} quantisation with act-order ({part})")


@partial(jax.jit, static_argnames=("shifts", "outputs"))
def _levels_by_output(words: Array, shifts: tuple[int, ...], outputs: int) -> Array:
    """From `words [columns, out/n]` to levels `[out, columns]`."""
    mask = 2 ** (32 // len(shifts)) - 1
    by_word = words.swapaxes(-1, -2)[..., None, :]
    levels: Array = (by_word >> jnp.array(shifts, jnp.uint32)[:, None]) & mask
    return levels.reshape(*words.shape[:-2], -1, words.shape[-2])[..., :outputs, :]


@partial(jax.jit, static_argnames="outputs")
def _repack_awq(words: Array, outputs: int) -> Array:
    """From words of eight outputs to words of eight inputs, with no unpacked copy."""
    repacked = jnp.uint32(0)
    for position in range(8):
        levels = _levels_by_output(words[..., position::8, :], _AWQ_SHIFTS, outputs)
        repacked |= levels << 4 * position
    return jnp.asarray(repacked)


@jax.jit
def _scales_and_biases(scales: Array, zeros: Array, groups: Array) -> tuple[Array, Array]:
    scales = scales.astype(jnp.float32)
    biases = -scales * jnp.asarray(zeros, jnp.float32)
    return scales[..., groups], biases[..., groups]
