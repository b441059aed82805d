"""The forms in which weight files differ from what the layers declare."""

import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from ..errors import StartupError
from .formats import MLX_FORMATS
from .layout import plain_name
from .quantization import Packing
from .spec import ModelSpec

Tensor = TypeVar("Tensor")

HEAD_MATRIX = "mtp.fc.weight"  # files that have this have an MTP head

_STACKED = re.compile(r"(?P<module>.*)\.switch_mlp\.(?P<projection>\w+)\.(?P<part>\w+)")
_PLAIN_TYPES = ("BF16", "F16", "F32", "F64")  # as safetensors names them


class StoredType(NamedTuple):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


def by_declared_name(files: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The tensors of all the files, under the names that the layers declare.

    The last file may be that of `--mtp-head`. Its head replaces the whole of the model's own.
    If it is a shard of the original, its other tensors replace nothing.
    """
    merged: dict[str, Tensor] = {}
    for file in files:
        tensors = {plain_name(name): tensor for name, tensor in file.items()}
        if "fc.weight" in tensors and "pre_fc_norm_hidden.weight" in tensors:  # a head by itself
            tensors = {f"mtp.{name}": tensor for name, tensor in tensors.items()}
        if HEAD_MATRIX not in tensors:
            merged |= tensors
            continue
        if HEAD_MATRIX in merged:
            merged = {name: each for name, each in merged.items() if not name.startswith("mtp.")}
        merged = tensors | merged
    return merged


def is_mostly_float16(stored: Mapping[str, StoredType]) -> bool:
    counts = Counter(each.dtype for each in stored.values())
    return counts["F16"] > counts["BF16"] + counts["F32"]


def is_mlx_conversion(spec: ModelSpec, stored_shape: Callable[[str], Sequence[int]]) -> bool:
    """For `Weight.needs_unit_offset`. MLX's converter swaps a convolution's last two axes."""
    for name, weight in spec.weights.items():
        if weight.role == "convolution":
            return stored_shape(name)[-1] == 1
    return False


def with_indexed_packings(spec: ModelSpec, indexed: Iterable[str]) -> ModelSpec:
    """Before the download. mlx-lm's config omits what it left unpacked, and its index shows it."""
    names = {plain_name(name) for name in indexed}
    packed = {name.removesuffix(".scales") for name in names if name.endswith(".scales")}
    if not packed:  # a conversion may still have the original's index
        return spec
    plain = [
        name
        for name in spec.packings
        if name in names and name.removesuffix(".weight") not in packed
    ]
    return replace(spec, stored_packings=frozenset((name, None) for name in plain))


def with_stored_packings(spec: ModelSpec, stored: Mapping[str, StoredType]) -> ModelSpec:
    """The spec, with each matrix packed as the files hold it. A config says that only loosely."""
    declared = spec.quantization if spec.quantization and spec.quantization.stored else None
    dtypes = {name: each.dtype for name, each in stored.items()}
    found: dict[str, Packing | None] = {}
    for name, weight in spec.weights.items():
        if weight.role != "matrix":
            continue
        holder = find_holder(name, stored)
        scales = find_holder(f"{name.removesuffix('.weight')}.scales", stored)
        if holder and scales and dtypes[holder] == "U32":
            found[name] = mlx_packing(
                name,
                inputs=weight.shape[-1],
                words=stored[holder].shape,
                scales=stored[scales].shape,
                byte_scales=dtypes[scales] == "U8",
            )
        elif declared:
            found[name] = None if is_stored_plain(name, dtypes) else declared.usual
    return replace(spec, stored_packings=frozenset(found.items()))


def mlx_packing(
    name: str, *, inputs: int, words: Sequence[int], scales: Sequence[int], byte_scales: bool
) -> Packing:
    """From the shapes of a matrix's words and scales, as mlx-lm too infers it."""
    for row in MLX_FORMATS:
        if (row.value_bytes == 1) != byte_scales:
            continue
        for packing in (Packing(bits, group, row) for bits in row.bits for group in row.groups):
            lengths = (inputs * packing.bits // 32, inputs // packing.group)
            if packing.fits(inputs) and (*words[-1:], *scales[-1:]) == lengths:
                return packing
    raise StartupError(
        f"{name} has shape {tuple(words)} and scales of {tuple(scales)}, which no MLX format gives"
        f" the {inputs} inputs that config.json implies: get the model again"
    )


def is_stored_plain(name: str, dtypes: Mapping[str, str]) -> bool:
    holder = find_holder(name, dtypes)
    return holder is not None and dtypes[holder] in _PLAIN_TYPES


def find_holder(name: str, stored: Container[str]) -> str | None:
    """The stored tensor that holds this one, or else its first expert.

    Hugging Face has two forms for MLX's `switch_mlp` tensors. One has all the experts in one
    tensor, with the gate and the up projection joined. The other has a tensor for each expert.
    """
    if name in stored:
        return name
    match = _STACKED.fullmatch(name)
    if not match:
        return None
    experts = f"{match['module']}.experts"
    joined = "down_proj" if match["projection"] == "down_proj" else "gate_up_proj"
    # In the first form, `weight_scale_inv` is `down_proj_scale_inv`.
    all_experts = f"{experts}.{joined}{match['part'].removeprefix('weight')}"
    for holder in (all_experts, _one_expert(match, 0)):
        if holder in stored:
            return holder
    return None


def stacked_experts(
    name: str, stored: Container[str], read: Callable[[str], Any], stack: Callable[[list[Any]], Any]
) -> Any:
    """One of MLX's `switch_mlp` tensors, from either of Hugging Face's forms; else None."""
    match = _STACKED.fullmatch(name)
    holder = find_holder(name, stored)
    if not match or not holder:
        return None
    if holder == _one_expert(match, 0):
        parts: list[Any] = []
        while (part := _one_expert(match, len(parts))) in stored:
            parts.append(read(part))
        return stack(parts)
    joined = read(holder)
    one_scale_each = joined.ndim == 1 or joined.shape[1] == 1
    if match["projection"] == "down_proj" or one_scale_each:
        return joined
    half = joined.shape[1] // 2
    return joined[:, :half] if match["projection"] == "gate_proj" else joined[:, half:]


def _one_expert(stacked: re.Match[str], index: int) -> str:
    return f"{stacked['module']}.experts.{index}.{stacked['projection']}.{stacked['part']}"


def fix_for(name: str) -> str:
    """What to do about a tensor that is missing or has a wrong shape."""
    if name.startswith("mtp."):
        return "give this model's own head as --mtp-head, or use --speculate ngram"
    return "get the model again"
