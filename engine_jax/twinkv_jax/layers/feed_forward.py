"""The code for each kind of feed-forward part, behind one interface."""

from jax import Array

from twinkv_common.model.layers import Experts, FeedForward, MlpAndExperts

from ..kernels import Kernels
from ..weights.packed import Tensors
from . import experts, mlp, mlp_and_experts


def forward(
    spec: FeedForward, kernels: Kernels, weights: Tensors, x: Array, tokens: Array
) -> Array:
    """The output for `x [B, T, width]` of `tokens [B, T]`, added up over the ranks."""
    if isinstance(spec, MlpAndExperts):
        return mlp_and_experts.forward(spec, kernels, weights, x, tokens)
    if isinstance(spec, Experts):
        return kernels.all_reduce(experts.forward(spec, kernels, weights, x, tokens))
    return kernels.all_reduce(mlp.forward(spec, kernels, weights, x))
