"""The gated MLP."""

from dataclasses import dataclass, replace
from typing import Literal

from ..support import Kind
from ..tensors import Weight, column_parallel, per_rank, row_parallel

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, kw_only=True)
class ClampedSwiglu:
    """Takes the place of `silu(gate) * up`, with `gate * sigmoid(alpha * gate) * (up + up_offset)`.

    First `gate` is clamped from above at `limit`, and `up` on both sides.
    """

    limit: float
    alpha: float = 1.0
    up_offset: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Mlp:
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`."""

    name: str = "mlp"
    width: int
    units: int
    activation: Activation | ClampedSwiglu = "silu"
    bias: bool = False

    @property
    def kind(self) -> Kind:
        return Kind.MLP

    @property
    def weights(self) -> dict[str, Weight]:
        return {
            **column_parallel(f"{self.name}.gate_proj", self.width, self.units, bias=self.bias),
            **column_parallel(f"{self.name}.up_proj", self.width, self.units, bias=self.bias),
            **row_parallel(f"{self.name}.down_proj", self.units, self.width, bias=self.bias),
        }

    def sharded(self, tp_size: int) -> "Mlp":
        return replace(self, units=per_rank(self.units, tp_size, "MLP units"))
