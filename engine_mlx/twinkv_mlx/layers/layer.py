"""A decoder layer, built from its declaration."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from twinkv_common.model import layers as declared
from twinkv_common.model.support import Kind

from ..parallel import Group
from ..weights.modules import Weights
from .attention import Attention
from .compressed_attention import CompressedAttention
from .feed_forward import FeedForward
from .gated_delta import GatedDelta
from .hyper_connections import connection
from .mixer import Mixer, Segment
from .per_layer_inputs import InputGate
from .sliding_attention import SlidingAttention

_MIXERS: dict[Kind, Callable[[Any, Weights, int], Mixer]] = {
    Kind.ATTENTION: Attention,
    Kind.SLIDING_ATTENTION: SlidingAttention,
    Kind.COMPRESSED_ATTENTION: CompressedAttention,
    Kind.GATED_DELTA: GatedDelta,
}


class Layer:
    """A mixer and then a feed-forward part, each with its norms and its residual."""

    def __init__(self, spec: declared.Layer, weights: Weights, index: int, group: Group) -> None:
        """`index` is the layer's place in `ModelSpec.all_layers`, which names its state."""
        self._group = group
        self._mixer_norm = weights.norm(spec.mixer_norm)
        self.mixer = _MIXERS[spec.mixer.kind](spec.mixer, weights, index)
        self._mixer_output_norm = weights.optional_norm(spec.mixer_output_norm)
        self._feed_forward_norm = weights.optional_norm(spec.feed_forward_norm)
        self._feed_forward = FeedForward(spec.feed_forward, weights, group)
        self._feed_forward_output_norm = weights.optional_norm(spec.feed_forward_output_norm)
        self._mixer_connection = connection(spec.mixer_connection, weights)
        self._feed_forward_connection = connection(spec.feed_forward_connection, weights)
        self._input_gate = InputGate(spec.input_gate, weights) if spec.input_gate else None
        self._scalar = weights.tensor("layer_scalar") if spec.scaled else None

    def __call__(
        self,
        x: mx.array,
        tokens: mx.array,
        segments: Sequence[Segment],
        layer_input: mx.array | None = None,
    ) -> mx.array:
        x, merge = self._mixer_connection(x)
        mixed = self._group.all_reduce(self.mixer(self._mixer_norm(x), segments))
        x, merge = self._feed_forward_connection(merge(self._mixer_output_norm(mixed)))
        fed = self._feed_forward(self._feed_forward_norm(x), tokens)
        x = merge(self._feed_forward_output_norm(fed))
        if self._input_gate:
            assert layer_input is not None
            x = self._input_gate(x, layer_input)
        if self._scalar is not None:
            x = x * self._scalar
        return x
