"""The gated MLP."""

from collections.abc import Callable
from functools import partial

import jax
from jax import Array

from twinkv_common.model.layers import Activation, Mlp

from ..kernels import Kernels
from ..weights.packed import Tensors
from .linear import linear

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


def forward(spec: Mlp, kernels: Kernels, weights: Tensors, x: Array) -> Array:
    gate = linear(kernels, weights, f"{spec.name}.gate_proj", x)
    up = linear(kernels, weights, f"{spec.name}.up_proj", x)
    hidden = ACTIVATIONS[spec.activation](gate) * up
    return linear(kernels, weights, f"{spec.name}.down_proj", hidden)
