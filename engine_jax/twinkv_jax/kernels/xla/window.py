"""Attention over a copy of each row's ring, followed by the step's own tokens."""

import jax.numpy as jnp
from jax import Array

from ...cache.pool import KvPool, from_bits, read_lanes
from .attention import attend, scale_queries, with_sinks


def window_attention(
    queries: Array,
    rings: KvPool,
    own: KvPool,
    lanes: Array,
    starts: Array,
    sinks: Array | None = None,
) -> Array:
    keys = from_bits(jnp.concatenate([read_lanes(rings.keys, lanes), own.keys], 1))
    values = from_bits(jnp.concatenate([read_lanes(rings.values, lanes), own.values], 1))
    seen = _seen(starts, window=rings.keys.shape[1], count=queries.shape[1])
    output, log_total = attend(scale_queries(queries, keys.dtype), keys, values, seen)
    return with_sinks(output, log_total, sinks)


def _seen(starts: Array, *, window: int, count: int) -> Array:
    """`[B, T, window + T]`: which of the ring's slots and the step's tokens each query sees."""
    positions = starts[:, None] + jnp.arange(count)
    newest = starts[:, None] - 1
    in_ring = newest - (newest - jnp.arange(window)) % window  # negative if never written
    key_positions = jnp.concatenate([in_ring, positions], 1)[:, None]
    distance = positions[:, :, None] - key_positions
    return (key_positions >= 0) & (distance >= 0) & (distance < window)
