"""The code for each kind of mixer, behind one interface."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array

from twinkv_common.model.layers import Attention, GatedDelta, Mixer
from twinkv_common.model.support import Kind

from ..cache.pool import LayerState
from ..kernels import Kernels
from ..weights.packed import Tensors
from . import attention, compressed_attention, gated_delta, sliding_attention
from .batch import Batch, join_tokens, split_tokens

Pending = tuple[Any, ...]  # the arrays that a mixer leaves for its `commit`, as a named tuple
# A rank's part of the output, the layer's state, and what each batch leaves to commit.
Mixed = tuple[Array, LayerState, Sequence[Pending | None]]


class SharedKv(NamedTuple):
    """What a layer has left in a pass, for the later layers that read its keys and values."""

    state: LayerState
    pending: Sequence[Any]  # for each batch


class MixerCode(NamedTuple):
    """Both take the mixer's declaration first. `commit` gets the batch of the kept tokens."""

    forward: Callable[
        [Any, Kernels, Tensors, LayerState, Array, list[Batch], tuple[bool, ...]], Mixed
    ]
    commit: Callable[[Any, Kernels, LayerState, Any, Batch], LayerState] | None = None


def _mix_attention(
    spec: Attention,
    kernels: Kernels,
    weights: Tensors,
    state: LayerState,
    x: Array,
    batches: list[Batch],
    tentative: tuple[bool, ...],
) -> Mixed:
    output, state = attention.forward(spec, kernels, weights, state, x, batches)
    return output, state, [None] * len(batches)


def _mix_window(
    spec: Attention,
    kernels: Kernels,
    weights: Tensors,
    state: LayerState,
    x: Array,
    batches: list[Batch],
    tentative: tuple[bool, ...],
) -> Mixed:
    output, pending = sliding_attention.forward(spec, kernels, weights, state, x, batches)
    return output, state, pending


def _commit_window(
    spec: Attention,
    kernels: Kernels,
    state: LayerState,
    pending: sliding_attention.Pending,
    batch: Batch,
) -> LayerState:
    return sliding_attention.commit(state, pending, batch)


def _mix_delta(
    spec: GatedDelta,
    kernels: Kernels,
    weights: Tensors,
    state: LayerState,
    x: Array,
    batches: list[Batch],
    tentative: tuple[bool, ...],
) -> Mixed:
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


def _commit_delta(
    spec: GatedDelta,
    kernels: Kernels,
    state: LayerState,
    pending: gated_delta.Pending,
    batch: Batch,
) -> LayerState:
    return gated_delta.commit(kernels, state, pending, batch)


MIXERS = {
    Kind.ATTENTION: MixerCode(_mix_attention),
    Kind.SLIDING_ATTENTION: MixerCode(_mix_window, _commit_window),
    Kind.GATED_DELTA: MixerCode(_mix_delta, _commit_delta),
    Kind.COMPRESSED_ATTENTION: MixerCode(compressed_attention.forward, compressed_attention.commit),
}


def mix_shared(
    spec: Mixer,
    kernels: Kernels,
    weights: Tensors,
    shared: SharedKv,
    x: Array,
    batches: list[Batch],
) -> Array:
    """A rank's part of the output of a layer that keeps no state, and reads another's."""
    assert isinstance(spec, Attention)
    if spec.window:
        output, _ = sliding_attention.forward(
            spec, kernels, weights, shared.state, x, batches, shared.pending
        )
    else:
        output, _ = attention.forward(spec, kernels, weights, shared.state, x, batches)
    return output


def commit(
    spec: Mixer, kernels: Kernels, state: LayerState, pending: Pending | None, batch: Batch
) -> LayerState:
    """Advance a mixer's state over the real tokens of the batch that left `pending`."""
    if pending is None:
        return state
    advance = MIXERS[spec.kind].commit
    assert advance
    return state | advance(spec, kernels, state, pending, batch)
