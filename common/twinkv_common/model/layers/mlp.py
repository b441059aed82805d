"""The gated MLP."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from ..formats import SMALLEST_GROUP
from ..support import Kind
from ..tensors import Weight, column_parallel, per_rank, row_parallel

Activation = Literal["silu", "gelu_tanh"]

_UNIT_BLOCK = 64  # the usual group of quantised weights, and what a GPU's kernels take at a time
_MOST_PADDED = 1.25  # times the units, if an even split would leave the smallest groups whole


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
        return replace(self, units=units_per_rank(self.units, tp_size, "MLP units"))


def units_per_rank(units: int, tp_size: int, what: str) -> int:
    """Whole blocks of units stay whole, and the last ranks' shares are filled up with zeros."""
    blocks, spare = divmod(units, _UNIT_BLOCK)
    if spare or blocks < tp_size:
        return per_rank(units, tp_size, what)
    padded = math.ceil(blocks / tp_size) * _UNIT_BLOCK
    splits_evenly = units % (tp_size * SMALLEST_GROUP) == 0
    if splits_evenly and padded * tp_size > _MOST_PADDED * units:
        return units // tp_size
    return padded
