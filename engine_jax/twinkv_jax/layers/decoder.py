"""The programs that take a batch from its tokens, through the layers, to its logits.

A *tentative* pass may be taken back, in part or whole. It leaves unchanged all state that cannot be
rewound, and returns what `commit_layers` needs to advance that state over the tokens that are kept.
Sliding windows go that way in every pass.

A pass may hold several batches, which share each read of the weights. Those that are tentative come
last, since XLA would copy a state that is written after it is read.
"""

from dataclasses import dataclass, field
from typing import assert_never

import jax
from jax import Array, lax

from twinkv_common.model.layers import Attention, Experts, FeedForward, GatedDelta, Layer, Mixer
from twinkv_common.model.spec import ModelSpec

from ..cache.pool import LayerState
from ..kernels import Kernels
from ..mesh import program
from ..weights.loader import Ends
from ..weights.packed import Matrix, Tensors
from . import attention, experts, gated_delta, mlp, sliding_attention
from .batch import Batch, Shape, join_tokens, split_tokens, unpack_batch
from .norm import apply_norm, rms_norm

Pending = gated_delta.Pending | sliding_attention.Pending


@dataclass(frozen=True)
class LayerGroup:
    """Consecutive layers that run as one program. Equal groups share that program."""

    # JAX hashes a static argument at every call, which would take long for these.
    layers: tuple[Layer, ...] = field(hash=False)
    indices: slice = field(compare=False)


@program()
def embed(
    embedding: Matrix,
    last_tokens: Array,
    packed: Array,
    *,
    spec: ModelSpec,
    kernels: Kernels,
    shape: Shape,
) -> tuple[Array, Batch]:
    mixers = [layer.mixer for layer in spec.all_layers]
    ropes = dict.fromkeys(mixer.rope for mixer in mixers if isinstance(mixer, Attention))
    batch = unpack_batch(packed, shape, last_tokens).with_rotations(ropes)
    return kernels.embed(embedding, batch.tokens) * spec.embedding_scale, batch


@program(donate="states")
def run_layers(
    weights: list[Tensors],
    states: list[LayerState],
    inputs: list[Array],
    batches: list[Batch],
    *,
    group: LayerGroup,
    kernels: Kernels,
    tentative: tuple[bool, ...],
) -> tuple[list[Array], list[LayerState], list[list[Pending | None]]]:
    """Each batch's output, each layer's state, and each layer's `Pending` for each batch."""
    x = join_tokens(inputs)
    new_states = []
    all_pending = []
    for layer, layer_weights, state in zip(group.layers, weights, states, strict=True):
        x, state, pending = run_layer(
            layer_weights, state, x, batches, spec=layer, kernels=kernels, tentative=tentative
        )
        new_states.append(state)
        all_pending.append(pending)
    return split_tokens(x, batches), new_states, all_pending


@program()
def run_layer(
    weights: Tensors,
    state: LayerState,
    x: Array,
    batches: list[Batch],
    *,
    spec: Layer,
    kernels: Kernels,
    tentative: tuple[bool, ...],
) -> tuple[Array, LayerState, list[Pending | None]]:
    """This is a program so that it is traced once for each shape, however deep the model is."""
    with jax.named_scope("mixer"):
        normed = apply_norm(spec.mixer_norm, weights, x)
        mixed, state, pending = _mix(
            spec.mixer, kernels, weights, state, normed, batches, tentative
        )
        x += apply_norm(spec.mixer_output_norm, weights, kernels.all_reduce(mixed))
    with jax.named_scope("feed_forward"):
        normed = apply_norm(spec.feed_forward_norm, weights, x)
        output = _feed_forward(spec.feed_forward, kernels, weights, normed)
        x += apply_norm(spec.feed_forward_output_norm, weights, kernels.all_reduce(output))
    return x, state, pending


@program(donate="states")
def commit_layers(
    states: list[LayerState], pending: list[Pending], batch: Batch, kept: Array, *, kernels: Kernels
) -> list[LayerState]:
    """Advance these layers over the first `kept [B]` tokens of each row of a pass."""
    batch = batch.keeping(kept)
    return [
        _commit(kernels, state, layer_pending, batch)
        for state, layer_pending in zip(states, pending, strict=True)
    ]


@program()
def last_hidden(x: Array, batch: Batch) -> Array:
    return batch.last_of(x)


@program()
def logits(ends: Ends, x: Array, *, spec: ModelSpec, kernels: Kernels) -> Array:
    return kernels.logits(rms_norm(x, ends.norm, spec.norm.eps), ends.output)


@program(donate="buffer")
def write_logits(
    ends: Ends, x: Array, buffer: Array, *, spec: ModelSpec, kernels: Kernels
) -> Array:
    """A CPU's sampler reads `buffer [rows, T, vocab]`, whose size does not follow the batch's."""
    return lax.dynamic_update_slice(buffer, logits(ends, x, spec=spec, kernels=kernels), (0, 0, 0))


def _mix(
    spec: Mixer,
    kernels: Kernels,
    weights: Tensors,
    state: LayerState,
    x: Array,
    batches: list[Batch],
    tentative: tuple[bool, ...],
) -> tuple[Array, LayerState, list[Pending | None]]:
    """A rank's part of the output, the layer's state, and what is left for `commit_layers`."""
    if isinstance(spec, GatedDelta):
        return _mix_delta(spec, kernels, weights, state, x, batches, tentative)
    if not isinstance(spec, Attention):
        assert_never(spec)
    if spec.window:
        output, new_kv = sliding_attention.forward(spec, kernels, weights, state, x, batches)
        return output, state, list(new_kv)
    output, state = attention.forward(spec, kernels, weights, state, x, batches)
    return output, state, [None] * len(batches)


def _mix_delta(
    spec: GatedDelta,
    kernels: Kernels,
    weights: Tensors,
    state: LayerState,
    x: Array,
    batches: list[Batch],
    tentative: tuple[bool, ...],
) -> tuple[Array, LayerState, list[Pending | None]]:
    joined = gated_delta.project(spec, kernels, weights, x)
    by_batch = zip(*(split_tokens(product, batches) for product in joined), strict=True)
    outputs = []
    all_pending: list[Pending | None] = []
    for products, batch, is_tentative in zip(by_batch, batches, tentative, strict=True):
        projected = gated_delta.Projected(*products)
        output, state, pending = gated_delta.mix(
            spec, kernels, weights, state, projected, batch, tentative=is_tentative
        )
        outputs.append(output)
        all_pending.append(pending)
    output = gated_delta.project_output(spec, kernels, weights, join_tokens(outputs))
    return output, state, all_pending


def _commit(kernels: Kernels, state: LayerState, pending: Pending, batch: Batch) -> LayerState:
    if isinstance(pending, gated_delta.Pending):
        return gated_delta.commit(kernels, state, pending, batch)
    return sliding_attention.commit(state, pending, batch)


def _feed_forward(spec: FeedForward, kernels: Kernels, weights: Tensors, x: Array) -> Array:
    if isinstance(spec, Experts):
        return experts.forward(spec, kernels, weights, x)
    return mlp.forward(spec, kernels, weights, x)
