"""A mixture of experts."""

import jax
from jax import Array

from twinkv_common.model.layers import Experts

from ..kernels import Kernels
from ..kernels.mlp import MlpMatrices, activation_function
from ..weights.packed import Tensors
from . import mlp, router
from .linear import linear


def forward(spec: Experts, kernels: Kernels, weights: Tensors, x: Array, tokens: Array) -> Array:
    choice = router.choose(spec, kernels, weights, x, tokens)
    output = routed(spec, kernels, weights, x, choice)
    if not spec.shared:
        return output
    shared = mlp.forward(spec.shared, kernels, weights, x)
    if spec.shared_gate:
        shared *= jax.nn.sigmoid(linear(kernels, weights, spec.shared_gate, x))
    return output + shared


def routed(
    spec: Experts, kernels: Kernels, weights: Tensors, x: Array, choice: router.Choice
) -> Array:
    """The weighted sum of the chosen experts' outputs."""
    stacks = MlpMatrices.named(weights, spec.name)
    if spec.bias:
        biases = weights[f"{spec.name}.gate_proj.bias"], weights[f"{spec.name}.up_proj.bias"]
        stacks = stacks._replace(biases=biases)
    activation = activation_function(spec.activation)
    by_expert = kernels.experts(x.reshape(-1, spec.width), choice.experts, stacks, activation)
    if spec.bias:
        down_bias = weights[f"{spec.name}.down_proj.bias"][choice.experts]
        by_expert = by_expert.astype(x.dtype) + down_bias
    return (by_expert * choice.weights[..., None]).sum(1).reshape(x.shape)
