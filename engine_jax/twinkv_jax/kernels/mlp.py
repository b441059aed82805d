"""The parts of a gated MLP, as the kernels take them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from twinkv_common.model.layers import Activation

from ..weights.packed import Matrix, Tensors

ActivationFunction = Callable[[Array, Array], Array]  # of the gate and the up projection

ACTIVATIONS: dict[Activation, ActivationFunction] = {
    "silu": lambda gate, up: jax.nn.silu(gate) * up,
    "gelu_tanh": lambda gate, up: jax.nn.gelu(gate, approximate=True) * up,
}


class MlpMatrices(NamedTuple):
    """Each is `[out, in]`, or for experts a stack of those."""

    gate: Matrix
    up: Matrix
    down: Matrix

    @staticmethod
    def named(weights: Tensors, name: str) -> "MlpMatrices":
        return MlpMatrices(
            gate=weights[f"{name}.gate_proj.weight"],
            up=weights[f"{name}.up_proj.weight"],
            down=weights[f"{name}.down_proj.weight"],
        )
