"""A mixture of experts, each of them a gated MLP."""

from dataclasses import dataclass, replace

from ..support import Kind
from ..tensors import Split, Weight, matrix, prefixed
from .mlp import Activation, ClampedSwiglu, Mlp, units_per_rank
from .router import Router


@dataclass(frozen=True, kw_only=True)
class Experts:
    """The weighted sum of the outputs of the experts that the router chooses for a token."""

    name: str = "mlp.switch_mlp"  # MLX's name for the experts, which are stacked
    width: int
    count: int
    active: int  # for each token
    units: int  # in each expert
    router: Router
    activation: Activation | ClampedSwiglu = "silu"
    bias: bool = False  # of each expert's three projections
    shared: Mlp | None = None  # runs on every token
    shared_is_gated: bool = True  # whether the sigmoid of `shared_gate` scales its output

    @property
    def kind(self) -> Kind:
        return Kind.EXPERTS

    @property
    def shared_gate(self) -> str | None:
        """The name of a linear layer with one output."""
        if self.shared and self.shared_is_gated:
            return f"{self.shared.name}_gate"
        return None

    @property
    def weights(self) -> dict[str, Weight]:
        weights = self.router.weights(width=self.width, count=self.count, active=self.active)
        weights.update(prefixed(self.name, self._stacks))
        if self.shared:
            weights.update(self.shared.weights)
        if self.shared_gate:
            weights[f"{self.shared_gate}.weight"] = matrix(1, self.width)
        return weights

    @property
    def _stacks(self) -> dict[str, Weight]:
        """Every rank has a part of every expert."""
        up = matrix(self.count, self.units, self.width, split=Split(axis=1))
        down = matrix(self.count, self.width, self.units, split=Split(axis=-1))
        stacks = {"gate_proj.weight": up, "up_proj.weight": up, "down_proj.weight": down}
        if self.bias:
            up_bias = Weight(shape=(self.count, self.units), role="vector", split=Split(axis=1))
            down_bias = Weight(shape=(self.count, self.width), role="vector", first_rank_only=True)
            stacks |= {"gate_proj.bias": up_bias, "up_proj.bias": up_bias}
            stacks["down_proj.bias"] = down_bias
        return stacks

    def sharded(self, tp_size: int) -> "Experts":
        return replace(
            self,
            shared=self.shared and self.shared.sharded(tp_size),
            units=units_per_rank(self.units, tp_size, "units in an expert"),
        )
