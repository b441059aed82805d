"""Per-layer inputs: a small vector for each token and layer, which that layer gates and adds."""

from dataclasses import dataclass

from ..support import Kind
from ..tensors import Split, Weight, matrix
from .mlp import Activation
from .norm import Norm


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddings:
    """Makes all the layers' inputs from a token and its scaled embedding `x`.

    Both terms of the sum are cut into one vector of `size` for each layer:

        projected = norm(per_layer_model_projection(x) / sqrt(width))
        inputs = (projected + embed_tokens_per_layer(token) * sqrt(size)) / sqrt(2)
    """

    width: int
    layers: int
    size: int
    norm: Norm

    @property
    def kind(self) -> Kind:
        return Kind.PER_LAYER_INPUTS

    def weights(self, vocab: int) -> dict[str, Weight]:
        joined = self.layers * self.size
        return {
            "embed_tokens_per_layer.weight": matrix(vocab, joined, split=Split(axis=0)),
            "per_layer_model_projection.weight": matrix(joined, self.width),
            **self.norm.weights,
        }


@dataclass(frozen=True, kw_only=True)
class InputGate:
    """`x + norm(per_layer_projection(activation(per_layer_input_gate(x)) * the layer's input))`.

    Its matrices are small, so every rank holds them whole and saves an all-reduce.
    """

    width: int
    size: int
    activation: Activation
    norm: Norm

    @property
    def weights(self) -> dict[str, Weight]:
        return {
            "per_layer_input_gate.weight": matrix(self.size, self.width),
            "per_layer_projection.weight": matrix(self.width, self.size),
            **self.norm.weights,
        }
