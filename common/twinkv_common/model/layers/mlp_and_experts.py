"""An MLP and a mixture of experts side by side, as in Gemma 4."""

from dataclasses import dataclass, replace

from ..support import Kind
from ..tensors import Weight
from .experts import Experts
from .mlp import Mlp
from .norm import Norm, norm_weights

INPUT_SCALE = "router.scale"
EXPERT_SCALES = "router.per_expert_scale"


@dataclass(frozen=True, kw_only=True)
class MlpAndExperts:
    """The sum of two branches, each of which is `output_norm(all_reduce(part(norm(x))))`.

    `x` is the residual, with no norm applied. The router reads `x` divided by its root mean square,
    times `INPUT_SCALE / sqrt(width)`. A chosen expert's weight is multiplied by its entry in
    `EXPERT_SCALES`.
    """

    mlp_norm: Norm
    mlp: Mlp
    mlp_output_norm: Norm
    experts_norm: Norm  # the router's norm has the same `eps`
    experts: Experts  # with no shared expert
    experts_output_norm: Norm

    @property
    def kind(self) -> Kind:
        return Kind.MLP_AND_EXPERTS

    @property
    def weights(self) -> dict[str, Weight]:
        norms = (self.mlp_norm, self.mlp_output_norm, self.experts_norm, self.experts_output_norm)
        return {
            **norm_weights(*norms),
            **self.mlp.weights,
            **self.experts.weights,
            INPUT_SCALE: Weight(shape=(self.experts.width,), role="vector"),
            EXPERT_SCALES: Weight(shape=(self.experts.count,), role="vector"),
        }

    def sharded(self, tp_size: int) -> "MlpAndExperts":
        return replace(self, mlp=self.mlp.sharded(tp_size), experts=self.experts.sharded(tp_size))
