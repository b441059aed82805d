"""Attention over a sliding window, which each lane keeps as a ring of keys and values.

The token at position p is in slot p % window. A write overwrites an older token for good, so a step
attends over the ring as it was plus its own tokens, and only `commit` writes. That is a
program of its own even when all tokens are kept: to read and write in one, XLA copies every ring.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from twinkv_common.model.layers import Attention

from ..cache.pool import NO_LANE, KvPool, LayerState, to_bits
from ..kernels import Kernels
from ..weights.packed import Tensors
from .attention import Heads, project, project_output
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
) -> tuple[Array, Sequence[Pending]]:
    all_heads = project(spec, kernels, weights, x, batches)
    attended, pending = zip(
        *map(partial(_attend, spec, kernels, state), all_heads, batches), strict=True
    )
    return project_output(spec, kernels, weights, attended, all_heads), pending


def _attend(
    spec: Attention, kernels: Kernels, state: LayerState, heads: Heads, batch: Batch
) -> tuple[Array, Pending]:
    assert spec.window
    # They are rounded before use, so that a result does not depend on where chunks end.
    pending = Pending(
        keys=to_bits(heads.keys, state["window_keys"]),
        values=to_bits(heads.values, state["window_values"]),
    )
    rings = KvPool(keys=state["window_keys"], values=state["window_values"])
    own = KvPool(keys=pending.keys, values=pending.values)
    return kernels.window_attention(heads.queries, rings, own, batch.lanes, batch.starts), pending


def commit(state: LayerState, pending: Pending, batch: Batch) -> LayerState:
    """Write each row's real tokens to its ring, or the last of them if they do not all fit."""
    window = state["window_keys"].shape[1]
    ends = batch.starts + batch.counts
    is_kept = batch.is_real & (batch.positions >= ends[:, None] - window)
    lanes = jnp.where(is_kept, batch.lanes[:, None], NO_LANE)
    slots = batch.positions % window
    return {
        "window_keys": state["window_keys"].at[lanes, slots].set(pending.keys, mode="drop"),
        "window_values": state["window_values"].at[lanes, slots].set(pending.values, mode="drop"),
    }
