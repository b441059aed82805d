"""Per-layer inputs: how they are made from a step's tokens, and how a layer adds its own."""

import mlx.core as mx

from twinkv_common.model import layers as declared

from ..parallel import Group
from ..weights.modules import Weights
from .embedding import embed
from .mlp import GATED_ACTIVATIONS


class LayerEmbeddings:
    def __init__(
        self, spec: declared.LayerEmbeddings, weights: Weights, own_vocab: int, group: Group
    ) -> None:
        self._spec = spec
        self._own_vocab = own_vocab
        self._group = group
        self._table = weights.embedding("embed_tokens_per_layer")
        self._projection = weights.linear("per_layer_model_projection")
        self._norm = weights.norm(spec.norm)

    def __call__(self, x: mx.array, tokens: mx.array) -> list[mx.array]:
        """Each layer's `[1, tokens, size]`, from the scaled embeddings `x`."""
        spec = self._spec
        projected = self._projection(x) * spec.width**-0.5
        normed = self._norm(projected.reshape(-1, spec.size)).reshape(projected.shape)
        own = embed(self._table, tokens, self._own_vocab, self._group)
        return list(mx.split((normed + own * spec.size**0.5) * 2**-0.5, spec.layers, axis=-1))


class InputGate:
    def __init__(self, spec: declared.InputGate, weights: Weights) -> None:
        self._activation = GATED_ACTIVATIONS[spec.activation]
        self._gate = weights.linear("per_layer_input_gate")
        self._projection = weights.linear("per_layer_projection")
        self._norm = weights.norm(spec.norm)

    def __call__(self, x: mx.array, layer_input: mx.array) -> mx.array:
        return x + self._norm(self._projection(self._activation(self._gate(x), layer_input)))
