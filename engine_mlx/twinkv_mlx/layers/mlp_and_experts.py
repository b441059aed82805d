"""An MLP and a mixture of experts side by side."""

import mlx.core as mx

from twinkv_common.model import layers as declared
from twinkv_common.model.layers.mlp_and_experts import EXPERT_SCALES, INPUT_SCALE

from ..parallel import Group
from ..weights.modules import Weights
from .experts import Experts
from .mlp import Mlp


class MlpAndExperts:
    """Returns the output, added up over the ranks."""

    def __init__(self, spec: declared.MlpAndExperts, weights: Weights, group: Group) -> None:
        self._group = group
        self._mlp_norm = weights.norm(spec.mlp_norm)
        self._mlp = Mlp(spec.mlp, weights)
        self._mlp_output_norm = weights.norm(spec.mlp_output_norm)
        self._experts_norm = weights.norm(spec.experts_norm)
        self._experts = Experts(spec.experts, weights)
        self._experts_output_norm = weights.norm(spec.experts_output_norm)
        self._eps = spec.experts_norm.eps
        self._input_scale = weights.tensor(INPUT_SCALE) * spec.experts.width**-0.5
        mx.eval(self._input_scale)
        self._expert_scales = weights.tensor(EXPERT_SCALES)

    def __call__(self, x: mx.array, tokens: mx.array) -> mx.array:
        dense = self._group.all_reduce(self._mlp(self._mlp_norm(x)))

        choice = self._experts.router(mx.fast.rms_norm(x, self._input_scale, self._eps), tokens)
        choice = choice._replace(weights=choice.weights * self._expert_scales[choice.experts])
        routed = self._group.all_reduce(self._experts.routed(self._experts_norm(x), choice))
        return self._mlp_output_norm(dense) + self._experts_output_norm(routed)
