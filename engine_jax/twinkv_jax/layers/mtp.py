"""The multi-token prediction (MTP) head: one attention layer that drafts the token after next.

Its KV at position t is made from the hidden vector at t - 1 and the token at t, so that like all
other KV it depends on no later token. Each lane's state carries its last hidden vector.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from twinkv_common.model.spec import ModelSpec

from ..cache.pool import LayerState, read_lanes, write_lanes
from ..kernels import Kernels
from ..mesh import program
from ..weights.loader import Ends, under
from ..weights.packed import Tensors
from .batch import Batch
from .decoder import run_layer
from .linear import linear
from .norm import apply_norm, rms_norm
from .sampler import NO_TOKEN


class _Drafting(NamedTuple):
    state: LayerState
    hidden: Array  # [B, 1, width]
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
) -> tuple[LayerState, Array | None]:
    """Write the head's KV for a pass whose last layer gave `x`.

    If the pass is tentative, this also returns the hidden vectors for `commit`.
    """
    hidden = rms_norm(x, ends.norm, spec.norm.eps)
    previous = jnp.concatenate([_carried(state, batch), hidden[:, :-1]], 1)
    _, state = _run_head(spec, kernels, ends, weights, state, previous, batch)
    if tentative:
        return state, hidden
    return _carry(state, hidden, batch), None


@program(donate="state")
def commit(state: LayerState, hidden: Array, batch: Batch, kept: Array) -> LayerState:
    return _carry(state, hidden, batch.keeping(kept))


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
    return _draft(spec, kernels, ends, weights, first, length)


@program(donate="state")
def draft_ahead(
    ends: Ends,
    weights: Tensors,
    state: LayerState,
    hidden: Array,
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
    first = _Drafting(state, kept.last_of(hidden), following.with_rotations(ropes))
    return _draft(spec, kernels, ends, weights, first, length)


def _draft(
    spec: ModelSpec, kernels: Kernels, ends: Ends, weights: Tensors, first: _Drafting, length: int
) -> tuple[LayerState, Array]:
    ropes = [rotation.rope for rotation in first.batch.rotations]

    def draft_token(drafting: _Drafting, _: None) -> tuple[_Drafting, Array]:
        state, previous, batch = drafting
        hidden, state = _run_head(spec, kernels, ends, weights, state, previous, batch)
        tokens = kernels.logits(hidden, ends.output).argmax(-1)
        batch = batch._replace(tokens=tokens, starts=batch.starts + 1).with_rotations(ropes)
        return _Drafting(state, hidden, batch), tokens[:, 0]

    # A loop would cut a GPU's command buffer.
    last, drafts = lax.scan(draft_token, first, length=length, unroll=not kernels.cpu)
    return last.state, drafts.T


def _carried(state: LayerState, batch: Batch) -> Array:
    return read_lanes(state["hidden"], batch.lanes)[:, None]


def _carry(state: LayerState, hidden: Array, batch: Batch) -> LayerState:
    last = batch.last_of(hidden)[:, 0]
    return state | {"hidden": write_lanes(state["hidden"], batch.lanes, last)}


def _run_head(
    spec: ModelSpec,
    kernels: Kernels,
    ends: Ends,
    weights: Tensors,
    state: LayerState,
    previous: Array,
    batch: Batch,
) -> tuple[Array, LayerState]:
    """The head's output for each token of the batch, given the hidden vector before it."""
    head = spec.loaded_head
    assert head
    embedded = apply_norm(head.embedding_norm, weights, kernels.embed(ends.embedding, batch.tokens))
    previous = apply_norm(head.hidden_norm, weights, previous)
    x = linear(kernels, weights, "fc", jnp.concatenate([embedded, previous], -1))
    layer_weights = under("layers.0.", weights)
    x, state, _ = run_layer(
        layer_weights, state, x, [batch], spec=head.layer, kernels=kernels, tentative=(False,)
    )
    return apply_norm(head.norm, weights, x), state
