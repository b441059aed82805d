"""A mixture of experts."""

import jax
from jax import Array, lax

from twinkv_common.model.layers import Experts

from ..kernels import Kernels
from ..kernels.mlp import ACTIVATIONS, MlpMatrices
from ..weights.packed import Tensors
from . import mlp
from .linear import linear


def forward(spec: Experts, kernels: Kernels, weights: Tensors, x: Array) -> Array:
    output = _routed(spec, kernels, weights, x.reshape(-1, spec.width)).reshape(x.shape)
    if spec.shared:
        gate = jax.nn.sigmoid(linear(kernels, weights, f"{spec.name}.shared_expert_gate", x))
        output += gate * mlp.forward(spec.shared, kernels, weights, x)
    return output


def _routed(spec: Experts, kernels: Kernels, weights: Tensors, x: Array) -> Array:
    router_logits = linear(kernels, weights, f"{spec.name}.gate", x)
    probs, chosen = lax.top_k(jax.nn.softmax(router_logits), spec.active)
    if spec.renormalised:
        probs /= probs.sum(-1, keepdims=True)
    stacks = MlpMatrices.named(weights, f"{spec.name}.switch_mlp")
    by_expert = kernels.experts(x, chosen, stacks, ACTIVATIONS[spec.activation])
    return (by_expert * probs[..., None]).sum(1)
