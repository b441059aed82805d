"""The forms in which weight files differ from what the layers declare."""

import re
from collections.abc import Callable, Container, Sequence
from typing import Any

from .spec import ModelSpec

_STACKED = re.compile(r"(?P<module>.*)\.switch_mlp\.(?P<projection>gate|up|down)_proj\.weight")


def is_mlx_conversion(spec: ModelSpec, stored_shape: Callable[[str], Sequence[int]]) -> bool:
    """For `Weight.needs_unit_offset`. MLX's converter swaps a convolution's last two axes."""
    for name, weight in spec.weights.items():
        if weight.role == "convolution":
            return stored_shape(name)[-1] == 1
    return False


def stacked_experts(
    name: str, stored: Container[str], read: Callable[[str], Any], stack: Callable[[list[Any]], Any]
) -> Any:
    """One of MLX's `switch_mlp` tensors, from either of Hugging Face's forms; else None."""
    match = _STACKED.fullmatch(name)
    if not match:
        return None
    experts = f"{match['module']}.experts"
    projection = match["projection"]

    # One form has all the experts in one tensor, with the gate and the up projection joined.
    if projection == "down" and f"{experts}.down_proj" in stored:
        return read(f"{experts}.down_proj")
    if projection != "down" and f"{experts}.gate_up_proj" in stored:
        joined = read(f"{experts}.gate_up_proj")
        half = joined.shape[1] // 2
        return joined[:, :half] if projection == "gate" else joined[:, half:]

    # The other has a tensor for each expert.
    parts: list[Any] = []
    while (part := f"{experts}.{len(parts)}.{projection}_proj.weight") in stored:
        parts.append(read(part))
    return stack(parts) if parts else None
