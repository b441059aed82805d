"""Attention over the whole context, whose keys and values are in the page pool."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from twinkv_common.model.layers import Attention, Layer

from ..cache.pool import PAGE, KvPool, LayerState, from_bits, to_bits
from ..kernels import Kernels
from ..mesh import program
from ..weights.packed import Tensors
from .batch import Batch
from .linear import linear
from .norm import apply_norm
from .rope import Rotation


class Heads(NamedTuple):
    """A step's tokens, projected, normed and rotated."""

    queries: Array  # [B, T, kv_heads, G, head_dim]
    keys: Array  # [B, T, kv_heads, head_dim]
    values: Array
    gates: Array  # as the queries, but empty unless the layer is gated


def forward(
    spec: Attention, kernels: Kernels, weights: Tensors, state: LayerState, x: Array, batch: Batch
) -> tuple[Array, LayerState]:
    """Nothing is left to commit, since KV past the end of a sequence is never read."""
    heads = project(spec, kernels, weights, x, batch)
    pool = KvPool(
        keys=_append(state["keys"], heads.keys, batch),
        values=_append(state["values"], heads.values, batch),
    )
    lengths = batch.starts + batch.counts
    attended = kernels.attention(heads.queries, pool, batch.table, batch.starts, lengths)
    output = project_output(spec, kernels, weights, attended, heads.gates)
    return output, state | {"keys": pool.keys, "values": pool.values}


def project(spec: Attention, kernels: Kernels, weights: Tensors, x: Array, batch: Batch) -> Heads:
    rows, count, _ = x.shape
    group = spec.heads // spec.kv_heads

    def heads_of(name: str, heads: int) -> Array:
        return linear(kernels, weights, f"{spec.name}.{name}", x).reshape(rows, count, heads, -1)

    def grouped(heads: Array) -> Array:
        return heads.reshape(rows, count, spec.kv_heads, group, heads.shape[-1])

    queries, gates = jnp.split(heads_of("q_proj", spec.heads), [spec.head_dim], -1)
    keys = heads_of("k_proj", spec.kv_heads)
    rotation = batch.rotation(spec.rope)
    queries = rotation.rotate(apply_norm(spec.q_norm, weights, queries))
    # The kernels divide the scores by the root of the head size, so this is 1 for most models.
    queries *= spec.scale * spec.head_dim**0.5
    return Heads(
        queries=grouped(queries),
        keys=rotation.rotate(apply_norm(spec.k_norm, weights, keys)),
        values=heads_of("v_proj", spec.kv_heads),
        gates=grouped(gates),
    )


def project_output(
    spec: Attention, kernels: Kernels, weights: Tensors, attended: Array, gates: Array
) -> Array:
    if spec.gated:
        attended *= jax.nn.sigmoid(gates)
    rows, count, *_ = attended.shape
    return linear(kernels, weights, f"{spec.name}.o_proj", attended.reshape(rows, count, -1))


def _append(stored: Array, new: Array, batch: Batch) -> Array:
    pages = jnp.take_along_axis(batch.table, batch.positions // PAGE, axis=1, mode="clip")
    pages = jnp.where(batch.is_real, pages, len(stored))  # a write past the last page is dropped
    return stored.at[pages, batch.positions % PAGE].set(to_bits(new, stored), mode="drop")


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
        # Stored keys have the gain already.
        rotation = Rotation.at(replace(layer.mixer.rope, gain=1.0), shift)
        keys = to_bits(rotation.rotate(from_bits(state["keys"][*source])), state["keys"])
        values = state["values"][*source]
        moved.append(
            {
                "keys": state["keys"].at[*target].set(keys, mode="drop"),
                "values": state["values"].at[*target].set(values, mode="drop"),
            }
        )
    return moved
