"""What the weight files say of a model that its config says loosely, or not at all."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from ..errors import StartupError
from .formats import MLX_FORMATS
from .quantization import Packing
from .spec import ModelSpec
from .stored_tensors import PLAIN_TYPES, Source, StoredTensors, fix_for, missing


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


def _mlx_packings(byte_scales: bool) -> list[Packing]:
    rows = [row for row in MLX_FORMATS if (row.value_bytes == 1) == byte_scales]
    return [Packing(bits, group, row) for row in rows for bits in row.bits for group in row.groups]
