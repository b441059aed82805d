"""What the weight files say of a model that its config says loosely, or not at all."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from ..errors import StartupError
from .formats import FP8_BLOCK, LARGEST_NVFP4, MLX_FORMATS
from .quantization import Packing
from .quantization_config import FormatError
from .spec import ModelSpec
from .stored_tensors import PLAIN_TYPES, SCALE_PARTS, Source, StoredTensors, fix_for, missing


class Fp8Scales(NamedTuple):
    name: str
    grid: tuple[int, ...]  # the shape to read them in: `[..., outputs / rows, groups]`
    rows: int  # that share a scale


class OuterScale(NamedTuple):
    """A factor on all of an NVFP4 matrix, or one for each expert, beside its groups' scales."""

    name: str
    divisor: int  # by which the stored values are divided


def is_mostly_float16(stored: StoredTensors) -> bool:
    counts = Counter(each.dtype for each in stored.entries.values())
    return counts["F16"] > counts["BF16"] + counts["F32"]


def is_mlx_conversion(spec: ModelSpec, stored: StoredTensors) -> bool:
    """For `Weight.needs_unit_offset`. MLX's converter swaps a convolution's last two axes."""
    for name, weight in spec.weights.items():
        if weight.role == "convolution":
            return stored[name].shape[-1] == 1
    return False


def with_indexed_packings(spec: ModelSpec, indexed: Iterable[str]) -> ModelSpec:
    """Before the download. mlx-lm's config omits what it left unpacked, and its index shows it."""
    names = {spec.layout.declared_name(name) for name in indexed}
    packed = {name.removesuffix(".scales") for name in names if name.endswith(".scales")}
    if not packed:  # a conversion may still have the original's index
        return spec
    plain = [
        name
        for name in spec.packings
        for holder in spec.layout.holders(name)
        if holder in names and holder.removesuffix(".weight") not in packed
    ]
    return replace(spec, stored_packings=frozenset((name, None) for name in plain))


def with_stored_packings(spec: ModelSpec, stored: StoredTensors) -> ModelSpec:
    """The spec, with each matrix packed as the files hold it."""
    declared = spec.quantization if spec.quantization and spec.quantization.stored else None
    found: dict[str, Packing | None] = {}
    for name, weight in spec.weights.items():
        if weight.role != "matrix":
            continue
        source = stored.source(name, weight)
        if stored.dtype(source.name) == "U32" and f"{source.module}.scales" in stored:
            found[name] = mlx_packing(stored, source)
        elif declared:
            found[name] = None if stored.dtype(source.name) in PLAIN_TYPES else declared.usual
    return replace(spec, stored_packings=frozenset(found.items()))


def stored_packing(spec: ModelSpec, stored: StoredTensors, source: Source) -> Packing | None:
    """How a loader is to read a matrix. Only MLX's formats can be told from the tensors alone."""
    dtype = stored.dtype(source.name)
    if dtype in PLAIN_TYPES:
        return None
    if dtype == "U32":  # the formats made for GPUs have signed words
        return mlx_packing(stored, source)
    if not stored.holds(source.name):
        raise missing(source.name)
    if not spec.quantization or spec.quantization.usual.format.mlx_mode:
        raise StartupError(
            f"{source.name} is packed in a way that config.json does not declare:"
            " restore its quantization_config, or use the bfloat16 original"
        )
    return spec.quantization.usual


def mlx_packing(stored: StoredTensors, source: Source) -> Packing:
    """From the shapes of a matrix's words and scales, as mlx-lm too infers it."""
    *outputs, inputs = source.shape
    scales_name = f"{source.module}.scales"
    words, scales = stored[source.name], stored[scales_name]
    for packing in _mlx_packings(byte_scales=scales.dtype == "U8"):
        row_words, row_groups = inputs * packing.bits // 32, inputs // packing.group
        if packing.fits(inputs) and words.shape[-1:] + scales.shape[-1:] == (row_words, row_groups):
            stored.check_shape(source.name, words.shape, (*outputs, row_words))
            stored.check_shape(scales_name, scales.shape, (*outputs, row_groups))
            return packing
    raise StartupError(
        f"{source.name} has shape {words.shape} and scales of {scales.shape}, which no MLX format"
        f" gives the {inputs} inputs that config.json implies: {fix_for(source.name)}"
    )


def outer_scale(stored: StoredTensors, source: Source) -> OuterScale | None:
    """ModelOpt always has one. MLX has one only for experts, and only in some conversions."""
    if f"{source.module}.weight_scale" in stored:
        found = OuterScale(f"{source.module}.weight_scale_2", divisor=1)
    elif f"{source.module}.global_scale" in stored:
        found = OuterScale(f"{source.module}.global_scale", divisor=LARGEST_NVFP4)
    else:
        return None
    stack = source.shape[:-2]
    if stored[found.name].shape != (*stack, 1):
        stored.check_shape(found.name, stored[found.name].shape, stack)
    return found


def fp8_scales(stored: StoredTensors, source: Source, packing: Packing) -> Fp8Scales:
    """Checks an FP8 matrix, which has a scale for each block, for each row, or for all of it."""
    *stack, outputs, inputs = source.shape
    _check_type(stored, source.name, "float8_e4m3fn", ("F8_E4M3",))
    stored.check_shape(source.name, stored[source.name].shape, source.shape)
    name = stored.first_part(source.module, SCALE_PARTS)
    _check_type(stored, name, "float32", (*PLAIN_TYPES, "F8_E8M0"))
    shape = stored[name].shape
    if packing.group == FP8_BLOCK:
        # The files do not show whether joined experts were packed before or after the join.
        if source.module.endswith(".gate_up_proj") and outputs % (2 * FP8_BLOCK):
            raise FormatError("FP8 quantisation with blocks that span two projections")
        rows, groups = FP8_BLOCK, math.ceil(inputs / FP8_BLOCK)
    else:
        count = math.prod(shape[len(stack) :])
        rows, groups = outputs if count == 1 else 1, 1
        shape = (*shape[: len(stack)], count, 1)
    grid = (*stack, math.ceil(outputs / rows), groups)
    stored.check_shape(name, shape, grid)
    return Fp8Scales(name, grid, rows)


def indexed_experts(spec: ModelSpec, name: str) -> int:
    """How many experts a table of indices chooses among: the rows of the router beside it."""
    return spec.weights[f"{name.rpartition('.')[0]}.weight"].shape[0]


def check_indices(spec: ModelSpec, name: str, lowest: int, highest: int) -> None:
    """No engine checks an index in a step, and a model that was pruned may keep its old table."""
    count = indexed_experts(spec, name)
    if lowest < 0 or highest >= count:
        raise StartupError(
            f"{name} names experts from {lowest} to {highest}, but config.json has {count}:"
            f" {fix_for(name)}"
        )


def _check_type(stored: StoredTensors, name: str, usual: str, allowed: tuple[str, ...]) -> None:
    tensor = stored[name]
    if tensor.dtype not in allowed:
        raise StartupError(
            f"{tensor.name} is {tensor.dtype}, but config.json implies {usual}: {fix_for(name)}"
        )


def _mlx_packings(byte_scales: bool) -> list[Packing]:
    rows = [row for row in MLX_FORMATS if (row.value_bytes == 1) == byte_scales]
    return [Packing(bits, group, row) for row in rows for bits in row.bits for group in row.groups]
