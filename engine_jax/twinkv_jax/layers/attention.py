"""Attention over the whole context, whose keys and values are in the page pool."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from twinkv_common.model.layers import Attention, Layer

from ..cache import kv
from ..cache.pool import KvPool, LayerState
from ..kernels import Kernels
from ..mesh import program
from ..weights.packed import Tensors
from .batch import Batch, join_tokens, split_tokens
from .linear import linear, linears
from .norm import apply_norm
from .rope import Rotation


class Heads(NamedTuple):
    """A step's tokens, projected, normed and rotated."""

    queries: Array  # [B, T, kv_heads, G, head_dim]
    kv: KvPool | None  # each [B, T, kv_heads, head_dim], unless the layer reuses another's
    gates: Array  # as the queries, but empty unless the layer is gated


def forward(
    spec: Attention,
    kernels: Kernels,
    weights: Tensors,
    state: LayerState,
    x: Array,
    batches: Sequence[Batch],
) -> tuple[Array, LayerState]:
    """Nothing is left to commit, since KV past the end of a sequence is never read.

    A layer that reuses another's KV is given that layer's state, and only reads it.
    """
    all_heads = project(spec, kernels, weights, x, batches)
    # Every write comes before any read, or XLA would copy the pool to keep them apart.
    pool = kv.pool_of(state)
    for heads, batch in zip(all_heads, batches, strict=True):
        if heads.kv:
            pool = pool._replace(
                keys=_append(pool.keys, heads.kv.keys, batch),
                values=_append(pool.values, heads.kv.values, batch),
            )
    sinks = sinks_of(spec, weights)
    attended = [
        kernels.attention(heads.queries, pool, batch.table, batch.starts, batch.ends, sinks)
        for heads, batch in zip(all_heads, batches, strict=True)
    ]
    output = project_output(spec, kernels, weights, attended, all_heads)
    return output, state | kv.state_of(pool)


def project(
    spec: Attention, kernels: Kernels, weights: Tensors, x: Array, batches: Sequence[Batch]
) -> list[Heads]:
    """Each batch's heads, from their joined tokens."""
    products = [
        split_tokens(product, batches)
        for product in linears(kernels, weights, spec.name, spec.inputs, x)
    ]
    return [
        _heads(spec, weights, batch, dict(zip(spec.inputs, own, strict=True)))
        for batch, *own in zip(batches, *products, strict=True)
    ]


def sinks_of(spec: Attention, weights: Tensors) -> Array | None:
    """`[kv_heads, G]`, as the kernels take them."""
    if not spec.sinks:
        return None
    sinks: Array = weights[f"{spec.name}.sinks"]
    return sinks.astype(jnp.float32).reshape(spec.kv_heads, -1)


def project_output(
    spec: Attention,
    kernels: Kernels,
    weights: Tensors,
    attended: Sequence[Array],
    all_heads: Sequence[Heads],
) -> Array:
    outputs = []
    for output, heads in zip(attended, all_heads, strict=True):
        if spec.gated:
            output *= jax.nn.sigmoid(heads.gates)
        outputs.append(output.reshape(*output.shape[:2], -1))
    return linear(kernels, weights, f"{spec.name}.o_proj", join_tokens(outputs))


def _heads(spec: Attention, weights: Tensors, batch: Batch, products: Tensors) -> Heads:
    rows, count = batch.tokens.shape
    group = spec.heads // spec.kv_heads

    def grouped(heads: Array) -> Array:
        return heads.reshape(rows, count, spec.kv_heads, group, heads.shape[-1])

    by_head = products["q_proj"].reshape(rows, count, spec.heads, -1)
    queries, gates = jnp.split(by_head, [spec.head_dim], -1)
    queries = batch.rotation(spec.rope).rotate(apply_norm(spec.q_norm, weights, queries))
    # The kernels divide the scores by the root of the head size, so this is 1 for most models.
    queries *= spec.scale * spec.head_dim**0.5
    if spec.query_scale:
        periods = batch.positions[..., None, None] // spec.query_scale.period
        queries *= 1 + spec.query_scale.beta * jnp.log1p(periods)
    own_kv = _own_kv(spec, weights, batch, products) if spec.kv_layer is None else None
    return Heads(queries=grouped(queries), kv=own_kv, gates=grouped(gates))


def _own_kv(spec: Attention, weights: Tensors, batch: Batch, products: Tensors) -> KvPool:
    keys = products["k_proj"].reshape(*batch.tokens.shape, spec.kv_heads, -1)
    values = keys if spec.values_from_keys else products["v_proj"].reshape(keys.shape)
    return KvPool(
        keys=batch.rotation(spec.rope).rotate(apply_norm(spec.k_norm, weights, keys)),
        values=apply_norm(spec.v_norm, weights, values),
    )


def _append(stored: kv.Stored, new: Array, batch: Batch) -> Any:
    return kv.write_tokens(stored, batch.slots(kv.page_count(stored)), kv.encode(new, like=stored))


@program(donate="states")
def move_tokens(
    states: list[LayerState],
    source: Array,
    target: Array,
    shift: Array,
    *,
    layers: tuple[Layer, ...],
) -> list[LayerState]:
    """Copy KV between slots, as `slots_of` gives them, and rotate the keys by `shift` positions."""
    moved = []
    for layer, state in zip(layers, states, strict=True):
        assert isinstance(layer.mixer, Attention)
        if layer.mixer.kv_layer is not None:
            moved.append(state)
            continue
        # Stored keys have the gain already.
        rotation = Rotation.at(replace(layer.mixer.rope, gain=1.0), shift)
        pool = kv.pool_of(state)
        keys = rotation.rotate(kv.decode(kv.read_tokens(pool.keys, source)))
        stored_keys = kv.encode(keys, like=pool.keys)
        stored_values = kv.read_tokens(pool.values, source)
        pool = pool._replace(
            keys=kv.write_tokens(pool.keys, target, stored_keys),
            values=kv.write_tokens(pool.values, target, stored_values),
        )
        moved.append(kv.state_of(pool))
    return moved
