"""The parts of a gated MLP, as the kernels take them."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from twinkv_common.model.layers import Activation, ClampedSwiglu

from ..weights.packed import Matrix, Tensors

ActivationFunction = Callable[[Array, Array], Array]  # of the gate and the up projection

ACTIVATIONS: dict[Activation, ActivationFunction] = {
    "silu": lambda gate, up: jax.nn.silu(gate) * up,
    "gelu_tanh": lambda gate, up: jax.nn.gelu(gate, approximate=True) * up,
}


@cache  # the function is a static argument of kernels, which compile once for each
def activation_function(spec: Activation | ClampedSwiglu) -> ActivationFunction:
    if not isinstance(spec, ClampedSwiglu):
        return ACTIVATIONS[spec]

    def clamped_swiglu(gate: Array, up: Array) -> Array:
        gate = jnp.minimum(gate, spec.limit)
        up = jnp.maximum(jnp.minimum(up, spec.limit), -spec.limit)
        return gate * jax.nn.sigmoid(spec.alpha * gate) * (up + spec.up_offset)

    return clamped_swiglu


class MlpMatrices(NamedTuple):
    """Each is `[out, in]`, or for experts a stack of those."""

    gate: Matrix
    up: Matrix
    down: Matrix
    # Of experts' gate and up projections, each `[experts, units]`.
    biases: tuple[Array, Array] | None = None

    @staticmethod
    def named(weights: Tensors, name: str) -> "MlpMatrices":
        return MlpMatrices(
            gate=weights[f"{name}.gate_proj.weight"],
            up=weights[f"{name}.up_proj.weight"],
            down=weights[f"{name}.down_proj.weight"],
        )
