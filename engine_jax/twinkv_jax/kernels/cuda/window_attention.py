"""Attention of a few new tokens over a sliding window, whose rings are read in place.

A lane's ring is a run of pages to the decode kernel. The step's own tokens are not in it yet, so
plain XLA attends to those few, and the two results are merged.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from twinkv_common.model.spec import ModelSpec

from ...cache.pool import PAGE, KvPool, from_bits
from ..xla import attention as xla
from . import attention_trial, decode_attention, flash
from .mosaic import Comparison


def serves(queries: Array, rings: KvPool) -> bool:
    return rings.keys.shape[1] % PAGE == 0 and decode_attention.serves(queries, rings)


@partial(jax.jit, static_argnames="interpret")  # so that the layers share one lowering
def window_attention(
    queries: Array,
    rings: KvPool,
    own: KvPool,
    lanes: Array,
    starts: Array,
    sinks: Array | None = None,
    *,
    interpret: bool,
) -> Array:
    """As `Kernels.window_attention`."""
    _, count, heads, _, dim = queries.shape
    lane_count, window, _, _ = rings.keys.shape
    ring_pages = window // PAGE
    pool = KvPool(*(ring.reshape(-1, PAGE, heads, dim) for ring in rings))
    is_real = lanes < lane_count
    table = jnp.where(is_real, lanes, 0)[:, None] * ring_pages + jnp.arange(ring_pages)
    lengths = jnp.where(is_real, jnp.minimum(starts, window), 0)
    ring = flash.Window(window, is_ring=True)
    with jax.named_scope("window_attention"):
        past = decode_attention.attend_rows(
            queries, pool, table, starts, lengths, window=ring, interpret=interpret
        )
    past_output, past_log_total = flash.from_tiles(past, queries.shape)

    own_output, own_log_total = xla.attend(
        xla.scale_queries(queries, jnp.bfloat16),
        from_bits(own.keys),
        from_bits(own.values),
        jnp.tri(count, dtype=bool)[None],
    )
    share = lax.logistic(own_log_total - past_log_total)
    output = past_output + share * (own_output - past_output)
    return xla.with_sinks(output, jnp.logaddexp(past_log_total, own_log_total), sinks)


def trial(spec: ModelSpec, dtype: str, *, interpret: bool) -> list[Comparison]:
    kernel = partial(window_attention, interpret=interpret)
    counts = (1, decode_attention.MOST_TOKENS)
    return attention_trial.compare_windowed(spec, dtype, kernel, serves, counts)
