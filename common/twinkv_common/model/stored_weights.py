"""The forms in which weight files differ from what the layers declare."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .spec import ModelSpec

_STACKED = re.compile(r"(?P<module>.*)\.switch_mlp\.(?P<projection>\w+)\.(?P<part>\w+)")
_PLAIN_TYPES = ("BF16", "F16", "F32", "F64")  # as safetensors names them


def is_mlx_conversion(spec: ModelSpec, stored_shape: Callable[[str], Sequence[int]]) -> bool:
    """For `Weight.needs_unit_offset`. MLX's converter swaps a convolution's last two axes."""
    for name, weight in spec.weights.items():
        if weight.role == "convolution":
            return stored_shape(name)[-1] == 1
    return False


def with_stored_packings(spec: ModelSpec, dtypes: Mapping[str, str]) -> ModelSpec:
    """The spec, with just those matrices packed that the files hold packed.

    A config lists them loosely or not at all. `dtypes` has the type of every stored tensor.
    """
    if not spec.quantization or not spec.quantization.stored:
        return spec
    exceptions = dict(spec.quantization.exceptions)
    for name, weight in replace(spec, mtp=True).weights.items():
        if weight.role != "matrix":
            continue
        if is_stored_plain(name, dtypes):
            exceptions[name] = None
        else:
            exceptions[name] = exceptions.get(name) or spec.quantization.usual
    quantization = replace(spec.quantization, exceptions=frozenset(exceptions.items()))
    return replace(spec, quantization=quantization)


def is_stored_plain(name: str, dtypes: Mapping[str, str]) -> bool:
    """Scales would not tell: `--mtp-head` may replace a packed matrix and leave its scales."""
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
