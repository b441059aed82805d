"""Tensor parallelism: the one table of what each rank holds, for both engines.

A rank runs a narrower model of the same kind, and the ranks add up their outputs after each block.
Arrays are of any library here, so the functions that join them take its `concatenate`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from ..errors import StartupError
from .spec import ModelSpec

Concatenate = Callable[[list[Any], int], Any]

# The first match gives a tensor's axis, and how it is dealt. Every rank holds all of the rest.
_RULES = [
    (r"^kv$", 3, "kv heads"),  # this and the next two are exported states
    (r"^matrix$", 1, "evenly"),
    (r"^window$", 2, "q, k and v"),
    (r"\.[kv]_proj\.", 0, "kv heads"),
    (r"\.(in_proj_qkv|conv1d)\.", 0, "q, k and v"),
    (r"\.(o|out|down)_proj\.bias$", 0, "once"),
    (r"\.(o|out|down)_proj\.", -1, "evenly"),
    (r"\.switch_mlp\.", 1, "evenly"),
    (r"\.(q_proj|gate_proj|up_proj|in_proj_[zab]|A_log|dt_bias)\b", 0, "evenly"),
    (r"^(embed_tokens|lm_head)\.", 0, "evenly"),
]


@dataclass(frozen=True)
class Sharding:
    spec: ModelSpec  # the whole model's
    tp_size: int

    @property
    def local(self) -> ModelSpec:
        """The model that one rank runs."""
        spec, tp_size = self.spec, self.tp_size
        if tp_size == 1:
            return spec

        def share(count: int, what: str) -> int:
            if count % tp_size:
                raise StartupError(
                    f"--tensor-parallel {tp_size} does not divide the model's {count} {what}:"
                    " choose a degree that does"
                )
            return count // tp_size

        d, e = spec.delta, spec.experts
        local = replace(
            spec,
            heads=share(spec.heads, "query heads"),
            kv_heads=1 if tp_size % spec.kv_heads == 0 else share(spec.kv_heads, "KV heads"),
            vocab=share(spec.vocab, "tokens"),
            mlp_width=share(spec.mlp_width, "MLP units"),
            experts=e and replace(e, width=share(e.width, "units in an expert")),
            delta=d
            and replace(
                d,
                key_heads=share(d.key_heads, "recurrent key heads"),
                value_heads=share(d.value_heads, "recurrent value heads"),
            ),
        )
        if packed := spec.quantization:
            whole, parts = (packed.packings(one.tensor_shapes()) for one in (spec, local))
            if cut := sorted(whole.keys() - parts.keys()):
                raise StartupError(
                    f"--tensor-parallel {tp_size} would cut the quantised groups of {cut[0]}:"
                    " choose a lower degree"
                )
        return local

    def part(self, name: str, array: Any, rank: int, concatenate: Concatenate) -> Any:
        """A rank's part of a weight, its scales or biases, or an exported state."""
        axis, how = _rule(name)
        if self.tp_size == 1 or not how:
            return array
        if how == "once":
            return array * int(rank == 0)
        shares = self._shares(how)
        ends, rank = self._ends(how, array.shape[axis]), rank * shares // self.tp_size
        parts = [
            _cut(array, axis, start + (size := (end - start) // shares) * rank, size)
            for start, end in zip([0, *ends], ends, strict=False)
        ]
        return parts[0] if len(parts) == 1 else concatenate(parts, axis)

    def whole(self, name: str, parts: Sequence[Any], concatenate: Concatenate) -> Any:
        """An exported state, from every rank's part of it."""
        axis, how = _rule(name)
        if self.tp_size == 1 or not how:
            return parts[0]
        ends = self._ends(how, parts[0].shape[axis])
        sections = [
            _cut(part, axis, start, end - start)
            for start, end in zip([0, *ends], ends, strict=False)
            for part in parts[:: self.tp_size // self._shares(how)]
        ]
        return concatenate(sections, axis)

    def _shares(self, how: str) -> int:
        """With more ranks than KV heads, neighbours hold copies of one."""
        return min(self.tp_size, self.spec.kv_heads) if how == "kv heads" else self.tp_size

    def _ends(self, how: str, size: int) -> list[int]:
        """Of the sections that are each dealt to all ranks."""
        if how != "q, k and v" or not (d := self.spec.delta):
            return [size]
        keys = d.key_heads * d.key_dim * size // d.conv_width
        return list(accumulate([keys, keys, size - 2 * keys]))


def _rule(name: str) -> tuple[int, str]:
    return next(((axis, how) for pattern, axis, how in _RULES if re.search(pattern, name)), (0, ""))


def _cut(array: Any, axis: int, start: int, size: int) -> Any:
    return array[(slice(None),) * (axis % array.ndim) + (slice(start, start + size),)]
