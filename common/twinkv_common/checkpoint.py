"""The forms in which checkpoints store experts."""

import re
from collections.abc import Callable, Container
from itertools import count, takewhile
from typing import Any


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
