"""A mixture of experts, on mlx-lm's `SwitchGLU`, which sorts a large step's tokens by expert."""

import mlx.core as mx
from mlx_lm.models.switch_layers import SwitchGLU

from twinkv_common.model import layers as declared

from ..weights.modules import Weights
from .mlp import GATED_ACTIVATIONS, Mlp


class Experts:
    """Returns this rank's share of the output, before the all-reduce."""

    def __init__(self, spec: declared.Experts, weights: Weights) -> None:
        self._spec = spec
        own = weights.under(spec.name)
        self._router = own.linear("gate")
        activation = GATED_ACTIVATIONS[spec.activation]
        self._experts = SwitchGLU(
            spec.width, spec.units, spec.count, activation=lambda up, gate: activation(gate, up)
        )
        self._experts.gate_proj = own.switch_linear("switch_mlp.gate_proj")
        self._experts.up_proj = own.switch_linear("switch_mlp.up_proj")
        self._experts.down_proj = own.switch_linear("switch_mlp.down_proj")
        if spec.shared:
            self._shared = Mlp(spec.shared, weights)
            self._shared_gate = own.linear("shared_expert_gate")

    def __call__(self, x: mx.array) -> mx.array:
        active = self._spec.active
        probs = mx.softmax(self._router(x), axis=-1, precise=True)
        chosen = mx.argpartition(probs, kth=-active, axis=-1)[..., -active:]
        scores = mx.take_along_axis(probs, chosen, axis=-1)
        if self._spec.renormalised:
            scores = scores / scores.sum(axis=-1, keepdims=True)
        output: mx.array = (self._experts(x, chosen) * scores[..., None]).sum(axis=-2)
        if self._spec.shared:
            output = output + mx.sigmoid(self._shared_gate(x)) * self._shared(x)
        return output
