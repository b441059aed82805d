"""The multi-token prediction (MTP) head: one layer that drafts the token after next.

Its KV at position t is made from the hidden vector at t - 1 and the token at t, so that like all
other KV it depends on no later token. Each lane's state carries its last hidden vector.

A draft advances a copy of any state that cannot be rewound, such as a window, and then drops it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from twinkv_common.model.layers import MtpHead
from twinkv_common.model.spec import ModelSpec

from ..cache.pool import LayerState, read_lanes, write_lanes
from ..kernels import Kernels
from ..mesh import program
from ..weights.loader import Ends, under
from ..weights.packed import Tensors
from . import mixers
from .batch import Batch
from .decoder import run_layer
from .hyper_connections import collapse
from .linear import linear
from .norm import apply_norm, rms_norm
from .sampler import NO_TOKEN


class Followed(NamedTuple):
    """What a tentative pass leaves for `commit`."""

    hidden: Array  # [B, T, hidden size]
    pending: mixers.Pending | None  # of the head's layer


class _Drafting(NamedTuple):
    state: LayerState
    hidden: Array  # [B, 1, hidden size]
    batch: Batch


@program(donate="state")
def follow(
    ends: Ends,
    weights: Tensors,
    state: LayerState,
    x: Array,
    batch: Batch,
    *,
    spec: ModelSpec,
    kernels: Kernels,
    tentative: bool,
) -> tuple[LayerState, Followed | None]:
    """Write the head's KV for a pass whose last layer gave `x`."""
    head = _head_of(spec)
    hidden = x if head.hyper_head else rms_norm(x, ends.norm, spec.norm.eps)
    previous = jnp.concatenate([_carried(state, batch), hidden[:, :-1]], 1)
    _, state, pending = _run_layer(head, kernels, ends, weights, state, previous, batch)
    followed = Followed(hidden, pending)
    if tentative:
        return state, followed
    return _advance(head, kernels, state, followed, batch), None


@program(donate="state")
def commit(
    state: LayerState,
    followed: Followed,
    batch: Batch,
    kept: Array,
    *,
    spec: ModelSpec,
    kernels: Kernels,
) -> LayerState:
    return _advance(_head_of(spec), kernels, state, followed, batch.keeping(kept))


@program(donate="state")
def draft(
    ends: Ends,
    weights: Tensors,
    state: LayerState,
    batch: Batch,
    *,
    spec: ModelSpec,
    kernels: Kernels,
    length: int,
) -> tuple[LayerState, Array]:
    """Drafts as `[B, length]`. The KV that this writes past a sequence's end is overwritten."""
    first = _Drafting(state, _carried(state, batch), batch)
    written, drafts = _draft(_head_of(spec), kernels, ends, weights, first, length)
    return state | written, drafts


@program(donate="state")
def draft_ahead(
    ends: Ends,
    weights: Tensors,
    state: LayerState,
    followed: Followed,
    batch: Batch,
    samples: Array,
    is_wanted: Array,
    *,
    spec: ModelSpec,
    kernels: Kernels,
    length: int,
) -> tuple[LayerState, Array]:
    """What `draft` would give once a tentative pass is committed up to its `samples [T, B]`."""
    kept = batch.keeping(jnp.where(is_wanted, (samples != NO_TOKEN).sum(0), 0))
    following = kept._replace(
        tokens=jnp.maximum(kept.last_of(samples.T[..., None])[:, 0], 0),
        starts=kept.ends,
        counts=jnp.minimum(kept.counts, 1),
    )
    ropes = [rotation.rope for rotation in batch.rotations]
    head = _head_of(spec)
    ahead = mixers.commit(head.layer.mixer, kernels, state, followed.pending, kept)
    first = _Drafting(ahead, kept.last_of(followed.hidden), following.with_rotations(ropes))
    written, drafts = _draft(head, kernels, ends, weights, first, length)
    return state | written, drafts


def _draft(
    head: MtpHead, kernels: Kernels, ends: Ends, weights: Tensors, first: _Drafting, length: int
) -> tuple[LayerState, Array]:
    """The head's pools of pages, which it has written to, and the drafts."""
    ropes = [rotation.rope for rotation in first.batch.rotations]

    def draft_token(drafting: _Drafting, _: None) -> tuple[_Drafting, Array]:
        state, previous, batch = drafting
        x, state, pending = _run_layer(head, kernels, ends, weights, state, previous, batch)
        state = mixers.commit(head.layer.mixer, kernels, state, pending, batch)
        normed = apply_norm(head.norm, weights, collapse(head.hyper_head, kernels, weights, x))
        tokens = kernels.logits(normed, ends.output).argmax(-1)
        batch = batch._replace(tokens=tokens, starts=batch.starts + 1).with_rotations(ropes)
        return _Drafting(state, x if head.hyper_head else normed, batch), tokens[:, 0]

    # A loop would cut a GPU's command buffer.
    last, drafts = lax.scan(draft_token, first, length=length, unroll=not kernels.cpu)
    pools = {name: last.state[name] for name, state in head.states.items() if state.per_token}
    return pools, drafts.T


def _head_of(spec: ModelSpec) -> MtpHead:
    assert spec.loaded_head
    return spec.loaded_head


def _carried(state: LayerState, batch: Batch) -> Array:
    return read_lanes(state["hidden"], batch.lanes)[:, None]


def _advance(
    head: MtpHead, kernels: Kernels, state: LayerState, followed: Followed, batch: Batch
) -> LayerState:
    state = mixers.commit(head.layer.mixer, kernels, state, followed.pending, batch)
    last = batch.last_of(followed.hidden)[:, 0]
    return state | {"hidden": write_lanes(state["hidden"], batch.lanes, last)}


def _run_layer(
    head: MtpHead,
    kernels: Kernels,
    ends: Ends,
    weights: Tensors,
    state: LayerState,
    previous: Array,
    batch: Batch,
) -> tuple[Array, LayerState, mixers.Pending | None]:
    """A tentative pass of the head's layer, given the hidden vector before each token."""
    embedded = apply_norm(head.embedding_norm, weights, kernels.embed(ends.embedding, batch.tokens))
    if head.hyper_head:
        streams = previous.reshape(*batch.tokens.shape, -1, head.width)
        x = linear(kernels, weights, "h_proj", apply_norm(head.hidden_norm, weights, streams))
        x += linear(kernels, weights, "e_proj", embedded)[..., None, :]
        x = x.reshape(previous.shape)
    else:
        previous = apply_norm(head.hidden_norm, weights, previous)
        x = linear(kernels, weights, "fc", jnp.concatenate([embedded, previous], -1))
    layer_weights = under("layers.0.", weights)
    x, state, [pending] = run_layer(
        layer_weights, state, x, [batch], spec=head.layer, kernels=kernels, tentative=(True,)
    )
    return x, state, pending
