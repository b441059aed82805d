"""The gated MLP."""

from jax import Array

from twinkv_common.model.layers import Mlp

from ..kernels import Kernels
from ..kernels.mlp import MlpMatrices, activation_function
from ..weights.packed import Tensors
from .linear import linear


def forward(spec: Mlp, kernels: Kernels, weights: Tensors, x: Array) -> Array:
    activation = activation_function(spec.activation)
    if not spec.bias:
        return kernels.mlp(x, MlpMatrices.named(weights, spec.name), activation)
    gate = linear(kernels, weights, f"{spec.name}.gate_proj", x)
    up = linear(kernels, weights, f"{spec.name}.up_proj", x)
    return linear(kernels, weights, f"{spec.name}.down_proj", activation(gate, up))
