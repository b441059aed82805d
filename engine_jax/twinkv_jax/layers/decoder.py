"""The programs that take a batch from its tokens, through the layers, to its logits.

A *tentative* pass may be taken back, in part or whole. It leaves unchanged all state that cannot be
rewound, and returns what `commit_layers` needs to advance that state over the tokens that are kept.
Sliding windows go that way in every pass.

A pass may hold several batches, which share each read of the weights. Those that are tentative come
last, since XLA would copy a state that is written after it is read.
"""

from dataclasses import dataclass, field

import jax
from jax import Array, lax

from twinkv_common.model.layers import GatedDelta, Layer, Mixer
from twinkv_common.model.spec import ModelSpec

from ..cache.pool import LayerState
from ..kernels import Kernels
from ..mesh import program
from ..weights.loader import Ends
from ..weights.packed import Matrix, Tensors
from . import feed_forward
from .batch import Batch, Shape, join_tokens, split_tokens, unpack_batch
from .mixers import MIXERS, Pending
from .norm import apply_norm, rms_norm


@dataclass(frozen=True)
class LayerGroup:
    """Consecutive layers that run as one program. Equal groups share that program."""

    # JAX hashes a static argument at every call, which would take long for these.
    layers: tuple[Layer, ...] = field(hash=False)
    indices: slice = field(default_factory=lambda: slice(None), compare=False)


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
        mixed, state, pending = MIXERS[spec.mixer.kind].forward(
            spec.mixer, kernels, weights, state, normed, batches, tentative
        )
        x += apply_norm(spec.mixer_output_norm, weights, kernels.all_reduce(mixed))
    with jax.named_scope("feed_forward"):
        normed = apply_norm(spec.feed_forward_norm, weights, x)
        tokens = join_tokens([batch.tokens[..., None] for batch in batches])[..., 0]
        output = feed_forward.forward(spec.feed_forward, kernels, weights, normed, tokens)
        x += apply_norm(spec.feed_forward_output_norm, weights, output)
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
        _commit(layer.mixer, kernels, state, layer_pending, batch)
        for layer, state, layer_pending in zip(group.layers, states, pending, strict=True)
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


def _commit(
    spec: Mixer, kernels: Kernels, state: LayerState, pending: Pending, batch: Batch
) -> LayerState:
    commit = MIXERS[spec.kind].commit
    assert commit
    return commit(spec, kernels, state, pending, batch)
