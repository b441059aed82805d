"""The forms in which checkpoints store experts and norms."""

import re
from collections.abc import Callable, Container
from itertools import count, takewhile
from typing import Any

from .spec import ModelSpec


def stacked_experts(
    name: str, stored: Container[str], read: Callable[[str], Any], stack: Callable[[list[Any]], Any]
) -> Any:
    """One of MLX's `switch_mlp` tensors, from either of Hugging Face's forms; else None."""
    if not (found := re.fullmatch(r"(.*)\.switch_mlp\.(gate|up|down)_proj\.weight", name)):
        return None
    experts, kind = f"{found[1]}.experts", found[2]
    if (fused := f"{experts}.{'down' if kind == 'down' else 'gate_up'}_proj") in stored:
        whole = read(fused)
        half = whole.shape[1] // 2
        return whole if kind == "down" else whole[:, :half] if kind == "gate" else whole[:, half:]
    each = (f"{experts}.{number}.{kind}_proj.weight" for number in count())
    parts = list(map(read, takewhile(stored.__contains__, each)))
    return stack(parts) if parts else None


def needs_unit_offset(name: str, spec: ModelSpec, converted: bool) -> bool:
    """Qwen3.5's norms scale by 1 + w. An MLX conversion has the 1 added, except in an MTP head."""
    as_published = name.startswith("mtp.") or (spec.architecture == "qwen3_5" and not converted)
    return as_published and "norm" in name and "linear_attn" not in name
