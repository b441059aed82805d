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
    """A chunk of several whole windows is cut into blocks, each of which is a row of its own.

    A block sees only itself and the one before it, so the scores do not grow as the chunk's square.
    """
    count = queries.shape[1]
    window = rings.keys.shape[1]
    block = count if count % window else window

    def in_blocks(x: Array) -> Array:
        return x.reshape(-1, block, *x.shape[2:])

    def after_window(ring: Array, tokens: Array) -> Array:
        before = ring
        if block < count:
            before = in_blocks(jnp.concatenate([ring, tokens[:, :-block]], 1))
        return jnp.concatenate([before, in_blocks(tokens)], 1)

    keys = from_bits(after_window(read_lanes(rings.keys, lanes), own.keys))
    values = from_bits(after_window(read_lanes(rings.values, lanes), own.values))
    positions = starts[:, None] + jnp.arange(count)
    newest = starts[:, None] - 1
    in_ring = newest - (newest - jnp.arange(window)) % window  # negative if never written
    key_positions = after_window(in_ring, positions)[:, None]
    distance = in_blocks(positions)[:, :, None] - key_positions
    seen = (key_positions >= 0) & (distance >= 0) & (distance < window)
    output, log_total = attend(scale_queries(in_blocks(queries), keys.dtype), keys, values, seen)
    return with_sinks(output, log_total, sinks).reshape(queries.shape)
