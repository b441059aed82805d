"""A mixture of experts, on mlx-lm's `SwitchGLU`, which sorts a large step's tokens by expert."""

import mlx.core as mx
from mlx_lm.models.switch_layers import SwitchGLU

from twinkv_common.model import layers as declared

from ..weights.modules import Weights
from .mlp import Mlp, activation_function
from .router import Choice, Router


class Experts:
    """Returns this rank's share of the output, before the all-reduce."""

    def __init__(self, spec: declared.Experts, weights: Weights) -> None:
        self._spec = spec
        self.router = Router(spec, weights)
        activation = activation_function(spec.activation)
        self._experts = SwitchGLU(
            spec.width, spec.units, spec.count, activation=lambda up, gate: activation(gate, up)
        )
        own = weights.under(spec.name)
        self._experts.gate_proj = own.switch_linear("gate_proj")
        self._experts.up_proj = own.switch_linear("up_proj")
        self._experts.down_proj = own.switch_linear("down_proj")
        if spec.shared:
            self._shared = Mlp(spec.shared, weights)
        if spec.shared_gate:
            self._shared_gate = weights.linear(spec.shared_gate)

    def __call__(self, x: mx.array, tokens: mx.array) -> mx.array:
        output = self.routed(x, self.router(x, tokens))
        if not self._spec.shared:
            return output
        shared = self._shared(x)
        if self._spec.shared_gate:
            shared = mx.sigmoid(self._shared_gate(x)) * shared
        return output + shared

    def routed(self, x: mx.array, choice: Choice) -> mx.array:
        """The weighted sum of the chosen experts' outputs."""
        by_expert: mx.array = self._experts(x, choice.experts)
        return (by_expert * choice.weights[..., None]).sum(axis=-2)
