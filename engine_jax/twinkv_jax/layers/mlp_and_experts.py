"""An MLP and a mixture of experts side by side."""

from jax import Array

from twinkv_common.model.layers import MlpAndExperts
from twinkv_common.model.layers.mlp_and_experts import EXPERT_SCALES, INPUT_SCALE

from ..kernels import Kernels
from ..weights.packed import Tensors
from . import experts, mlp, router
from .norm import apply_norm, rms_norm


def forward(
    spec: MlpAndExperts, kernels: Kernels, weights: Tensors, x: Array, tokens: Array
) -> Array:
    """The output, added up over the ranks."""
    dense = mlp.forward(spec.mlp, kernels, weights, apply_norm(spec.mlp_norm, weights, x))

    scaled = rms_norm(x, weights[INPUT_SCALE], spec.experts_norm.eps) * spec.experts.width**-0.5
    choice = router.choose(spec.experts, kernels, weights, scaled, tokens)
    choice = choice._replace(weights=choice.weights * weights[EXPERT_SCALES][choice.experts])
    normed = apply_norm(spec.experts_norm, weights, x)
    routed = experts.routed(spec.experts, kernels, weights, normed, choice)

    dense = apply_norm(spec.mlp_output_norm, weights, kernels.all_reduce(dense))
    return dense + apply_norm(spec.experts_output_norm, weights, kernels.all_reduce(routed))
