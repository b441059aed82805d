"""TEMPORARY: the flat attributes of `ModelSpec`, until both engines read its layers.

Delete this file, and every line elsewhere that is marked TEMPORARY.
"""

from functools import cached_property
from typing import Any, NamedTuple

from . import layers
from .rope import Rope


class Experts(NamedTuple):
    count: int  # type: ignore[assignment]
    active: int
    width: int
    renormalised: bool


class OldAttributes:
    @cached_property
    def _attention(self: Any) -> layers.Attention:
        return next(x.mixer for x in self.layers if isinstance(x.mixer, layers.Attention))

    @cached_property
    def _mlp(self: Any) -> layers.Mlp | None:
        part = self.layers[0].feed_forward
        return part.shared if isinstance(part, layers.Experts) else part

    @cached_property
    def delta(self: Any) -> layers.GatedDelta | None:
        return next((x.mixer for x in self.layers if isinstance(x.mixer, layers.GatedDelta)), None)

    @cached_property
    def experts(self: Any) -> Experts | None:
        part = self.layers[0].feed_forward
        if isinstance(part, layers.Experts):
            return Experts(part.count, part.active, part.units, part.renormalised)
        return None

    @cached_property
    def recurrent_layers(self: Any) -> tuple[bool, ...]:
        return tuple(isinstance(x.mixer, layers.GatedDelta) for x in self.layers)

    @property
    def kv_layers(self: Any) -> int:
        return int(self.recurrent_layers.count(False) + self.mtp)

    @property
    def norm_eps(self: Any) -> float:
        return float(self.norm.eps)

    @property
    def architecture(self) -> str:
        if self._attention.gated:
            return "qwen3_5"
        return "qwen3" if self._attention.q_norm else "llama"

    @property
    def mlp_width(self) -> int:
        return self._mlp.units if self._mlp else 0

    @property
    def mlp_bias(self) -> bool:
        return bool(self._mlp and self._mlp.bias)

    @property
    def heads(self) -> int:
        return self._attention.heads

    @property
    def kv_heads(self) -> int:
        return self._attention.kv_heads

    @property
    def head_dim(self) -> int:
        return self._attention.head_dim

    @property
    def attention_bias(self) -> bool:
        return self._attention.qkv_bias

    @property
    def output_bias(self) -> bool:
        return self._attention.output_bias

    @property
    def rope(self) -> Rope:
        return self._attention.rope

    def tensor_shapes(self: Any) -> dict[str, tuple[int, ...]]:
        return {name: weight.shape for name, weight in self.weights.items()}
