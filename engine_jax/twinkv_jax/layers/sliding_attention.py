"""Attention over a sliding window, which each lane keeps as a ring of keys and values.

The token at position p is in slot p % window. A write overwrites an older token for good, so a step
attends over the ring as it was plus its own tokens, and only `commit` writes. That is a
program of its own even when all tokens are kept: to read and write in one, XLA copies every ring.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from twinkv_common.model.layers import Attention

from ..cache.pool import KvPool, LayerState, to_bits
from ..kernels import Kernels
from ..weights.packed import Tensors
from .attention import Heads, project, project_output, sinks_of
from .batch import Batch


class Pending(NamedTuple):
    """A step's own keys and values, as the ring stores them."""

    keys: Array  # [B, T, kv_heads, head_dim]
    values: Array


def forward(
    spec: Attention,
    kernels: Kernels,
    weights: Tensors,
    state: LayerState,
    x: Array,
    batches: Sequence[Batch],
    shared: Sequence[Pending] | None = None,
) -> tuple[Array, Sequence[Pending]]:
    """A layer that reuses another's KV is given that layer's state, and its `shared` tokens."""
    all_heads = project(spec, kernels, weights, x, batches)
    all_pending = shared or [_pending(state, heads) for heads in all_heads]
    rings = KvPool(keys=state["window_keys"], values=state["window_values"])
    sinks = sinks_of(spec, weights)
    attended = [
        kernels.window_attention(
            heads.queries, rings, KvPool(*pending), batch.lanes, batch.starts, sinks
        )
        for heads, pending, batch in zip(all_heads, all_pending, batches, strict=True)
    ]
    return project_output(spec, kernels, weights, attended, all_heads), all_pending


def _pending(state: LayerState, heads: Heads) -> Pending:
    """They are rounded before use, so that a result does not depend on where chunks end."""
    assert heads.kv
    return Pending(
        keys=to_bits(heads.kv.keys, state["window_keys"]),
        values=to_bits(heads.kv.values, state["window_values"]),
    )


def commit(state: LayerState, pending: Pending, batch: Batch) -> LayerState:
    return {
        "window_keys": batch.write_ring(state["window_keys"], pending.keys),
        "window_values": batch.write_ring(state["window_values"], pending.values),
    }
