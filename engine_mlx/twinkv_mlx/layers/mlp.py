"""The gated MLP, and its activations."""

from collections.abc import Callable
from functools import cache

import mlx.core as mx
from mlx.nn.layers.activations import gelu_approx
from mlx_lm.models.activations import swiglu

from twinkv_common.model import layers as declared

from ..weights.modules import Weights

ActivationFunction = Callable[[mx.array, mx.array], mx.array]  # of the gate and the up projection


def _geglu(gate: mx.array, up: mx.array) -> mx.array:
    activated: mx.array = gelu_approx(gate)
    return activated * up


# Each computes `activation(gate) * up`, compiled into one kernel.
GATED_ACTIVATIONS: dict[declared.Activation, ActivationFunction] = {
    "silu": swiglu,
    "gelu_tanh": mx.compile(_geglu, shapeless=True),
}


@cache
def activation_function(spec: declared.Activation | declared.ClampedSwiglu) -> ActivationFunction:
    if not isinstance(spec, declared.ClampedSwiglu):
        return GATED_ACTIVATIONS[spec]

    def clamped_swiglu(gate: mx.array, up: mx.array) -> mx.array:
        gate = mx.minimum(gate, spec.limit)
        up = mx.clip(up, -spec.limit, spec.limit)
        return gate * mx.sigmoid(spec.alpha * gate) * (up + spec.up_offset)

    return mx.compile(clamped_swiglu, shapeless=True)


class Mlp:
    """Returns this rank's share of the output, before the all-reduce."""

    def __init__(self, spec: declared.Mlp, weights: Weights) -> None:
        self._activation = activation_function(spec.activation)
        own = weights.under(spec.name)
        self._gate_proj = own.linear("gate_proj")
        self._up_proj = own.linear("up_proj")
        self._down_proj = own.linear("down_proj")

    def __call__(self, x: mx.array) -> mx.array:
        return self._down_proj(self._activation(self._gate_proj(x), self._up_proj(x)))
