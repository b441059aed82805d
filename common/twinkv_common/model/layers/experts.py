"""A mixture of experts, each of them a gated MLP."""

from dataclasses import dataclass, replace

from ..support import Kind
from ..tensors import Split, Weight, matrix, per_rank, prefixed
from .mlp import Activation, Mlp


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A softmax over the router, `gate`, picks each token's experts and weights their outputs."""

    name: str = "mlp"
    width: int
    count: int
    active: int  # for each token
    units: int  # in each expert
    renormalised: bool  # whether the chosen experts' probabilities are scaled to add up to 1
    activation: Activation = "silu"
    shared: Mlp | None = None  # runs on every token, scaled by the sigmoid of `shared_expert_gate`

    @property
    def kind(self) -> Kind:
        return Kind.EXPERTS

    @property
    def weights(self) -> dict[str, Weight]:
        """The experts are stacked, under MLX's names. Every rank has a part of every expert."""
        up = matrix(self.count, self.units, self.width, split=Split(axis=1))
        down = matrix(self.count, self.width, self.units, split=Split(axis=-1))
        own = {
            "gate.weight": matrix(self.count, self.width),
            "switch_mlp.gate_proj.weight": up,
            "switch_mlp.up_proj.weight": up,
            "switch_mlp.down_proj.weight": down,
        }
        weights = prefixed(self.name, own)
        if self.shared:
            weights.update(self.shared.weights)
            weights[f"{self.name}.shared_expert_gate.weight"] = matrix(1, self.width)
        return weights

    def sharded(self, tp_size: int) -> "Experts":
        return replace(
            self,
            shared=self.shared and self.shared.sharded(tp_size),
            units=per_rank(self.units, tp_size, "units in an expert"),
        )
