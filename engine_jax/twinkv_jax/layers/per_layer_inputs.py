"""Per-layer inputs: how they are made from a pass's tokens, and how a layer adds its own."""

import jax.numpy as jnp
from jax import Array

from twinkv_common.model.layers import InputGate, LayerEmbeddings

from ..kernels import Kernels
from ..kernels.mlp import ACTIVATIONS
from ..mesh import program
from ..weights.packed import Tensors
from .batch import Batch, join_tokens, joined_ids
from .linear import linear
from .norm import apply_norm


@program()
def embed_layers(
    weights: Tensors,
    embedded: list[Array],
    batches: list[Batch],
    *,
    spec: LayerEmbeddings,
    kernels: Kernels,
) -> list[Array]:
    """Each layer's input for the batches' joined tokens, whose embeddings are `embedded`."""
    x = join_tokens(embedded)
    by_layer = (*x.shape[:-1], spec.layers, spec.size)
    projected = linear(kernels, weights, "per_layer_model_projection", x) * spec.width**-0.5
    projected = apply_norm(spec.norm, weights, projected.reshape(by_layer))
    own = kernels.embed(weights["embed_tokens_per_layer.weight"], joined_ids(batches))
    inputs = (projected + own.reshape(by_layer) * spec.size**0.5) * 2**-0.5
    return list(jnp.unstack(inputs, axis=-2))


def add(spec: InputGate, kernels: Kernels, weights: Tensors, x: Array, layer_input: Array) -> Array:
    gate = linear(kernels, weights, "per_layer_input_gate", x)
    gated = ACTIVATIONS[spec.activation](gate, layer_input)
    output = linear(kernels, weights, "per_layer_projection", gated)
    return x + apply_norm(spec.norm, weights, output)
