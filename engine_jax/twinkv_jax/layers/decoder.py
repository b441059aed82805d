"""The programs that take a batch from its tokens, through the layers, to its logits.

A *tentative* pass may be taken back, in part or whole. It leaves unchanged all state that cannot be
rewound, and returns what `commit_layers` needs to advance that state over the tokens that are kept.
Sliding windows go that way in every pass.

A pass may hold several batches, which share each read of the weights. Those that are tentative come
last, since XLA would copy a state that is written after it is read.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from twinkv_common.model.layers import GatedDelta, Layer
from twinkv_common.model.spec import ModelSpec

from ..cache.pool import LayerState
from ..kernels import Kernels
from ..mesh import program
from ..weights.loader import Ends
from ..weights.packed import Matrix, Tensors
from . import feed_forward, mixers, per_layer_inputs
from .batch import Batch, Shape, join_tokens, joined_ids, split_tokens, unpack_batch
from .groups import LayerGroup, kv_source
from .hyper_connections import branch, collapse
from .mixers import MIXERS, Pending, SharedKv
from .norm import apply_norm, rms_norm


class Context(NamedTuple):
    """What a group's layers read of the pass so far, besides their input. Most read nothing."""

    layer_inputs: Sequence[Array] = ()  # one for each layer of the group
    shared: Mapping[int, SharedKv] | None = None  # by the layers in `LayerGroup.borrowed`


NO_CONTEXT = Context()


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
    ropes = dict.fromkeys(mixer.rope for mixer in mixers if not isinstance(mixer, GatedDelta))
    batch = unpack_batch(packed, shape, last_tokens).with_rotations(ropes)
    x = kernels.embed(embedding, batch.tokens) * spec.embedding_scale
    if spec.hyper_head:
        x = jnp.tile(x, spec.hyper_head.streams)
    return x, batch


@program(donate="states")
def run_layers(
    weights: list[Tensors],
    states: list[LayerState],
    inputs: list[Array],
    batches: list[Batch],
    context: Context = NO_CONTEXT,
    *,
    group: LayerGroup,
    kernels: Kernels,
    tentative: tuple[bool, ...],
) -> tuple[list[Array], list[LayerState], list[list[Pending | None]]]:
    """Each batch's output, each layer's state, and each layer's `Pending` for each batch."""
    x = join_tokens(inputs)
    shared = dict(context.shared or {})
    new_states = []
    all_pending = []
    for place, layer in enumerate(group.layers):
        source = kv_source(layer)
        x, state, pending = run_layer(
            weights[place],
            states[place],
            x,
            batches,
            context.layer_inputs[place] if layer.input_gate else None,
            None if source is None else shared[source],
            spec=layer,
            kernels=kernels,
            tentative=tentative,
        )
        shared |= {
            index: SharedKv(state, pending) for index, at in group.own_sources if at == place
        }
        new_states.append(state)
        all_pending.append(pending)
    return split_tokens(x, batches), new_states, all_pending


@program()
def run_layer(
    weights: Tensors,
    state: LayerState,
    x: Array,
    batches: list[Batch],
    layer_input: Array | None = None,
    shared: SharedKv | None = None,
    *,
    spec: Layer,
    kernels: Kernels,
    tentative: tuple[bool, ...],
) -> tuple[Array, LayerState, list[Pending | None]]:
    """This is a program so that it is traced once for each shape, however deep the model is."""
    with jax.named_scope("mixer"):
        x, merge = branch(spec.mixer_connection, kernels, weights, x)
        x = apply_norm(spec.mixer_norm, weights, x)
        pending: Sequence[Pending | None] = [None] * len(batches)
        if shared:
            x = mixers.mix_shared(spec.mixer, kernels, weights, shared, x, batches)
        else:
            mix = MIXERS[spec.mixer.kind].forward
            x, state, pending = mix(spec.mixer, kernels, weights, state, x, batches, tentative)
        x = merge(apply_norm(spec.mixer_output_norm, weights, kernels.all_reduce(x)))
    with jax.named_scope("feed_forward"):
        x, merge = branch(spec.feed_forward_connection, kernels, weights, x)
        x = apply_norm(spec.feed_forward_norm, weights, x)
        x = feed_forward.forward(spec.feed_forward, kernels, weights, x, joined_ids(batches))
        x = merge(apply_norm(spec.feed_forward_output_norm, weights, x))
    if spec.input_gate:
        assert layer_input is not None
        x = per_layer_inputs.add(spec.input_gate, kernels, weights, x, layer_input)
    if spec.scaled:
        x *= weights["layer_scalar"]
    return x, state, list(pending)


@program(donate="states")
def commit_layers(
    states: list[LayerState],
    pending: list[Pending],
    batch: Batch,
    kept: Array,
    *,
    group: LayerGroup,
    kernels: Kernels,
) -> list[LayerState]:
    """Advance these layers over the first `kept [B]` tokens of each row of a pass."""
    batch = batch.keeping(kept)
    return [
        mixers.commit(layer.mixer, kernels, state, layer_pending, batch)
        for layer, state, layer_pending in zip(group.layers, states, pending, strict=True)
    ]


@program()
def last_hidden(x: Array, batch: Batch) -> Array:
    return batch.last_of(x)


@program()
def logits(ends: Ends, x: Array, *, spec: ModelSpec, kernels: Kernels) -> Array:
    x = collapse(spec.hyper_head, kernels, ends.outer, x)
    uncapped = kernels.logits(rms_norm(x, ends.norm, spec.norm.eps), ends.output)
    if spec.logit_cap:
        return spec.logit_cap * jnp.tanh(uncapped / spec.logit_cap)
    return uncapped


@program(donate="buffer")
def write_logits(
    ends: Ends, x: Array, buffer: Array, *, spec: ModelSpec, kernels: Kernels
) -> Array:
    """A CPU's sampler reads `buffer [rows, T, vocab]`, whose size does not follow the batch's."""
    return lax.dynamic_update_slice(buffer, logits(ends, x, spec=spec, kernels=kernels), (0, 0, 0))
