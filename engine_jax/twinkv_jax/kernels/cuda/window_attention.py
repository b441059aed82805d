"""Attention of a few new tokens over a sliding window, whose rings are read in place.

A lane's ring is a run of pages to the decode kernel. The step's own tokens are not in it yet, so
plain XLA attends to those few, and the two results are merged.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from twinkv_common.model.spec import ModelSpec

from ...cache.pool import NO_LANE, PAGE, KvPool, from_bits
from ..xla import attention as xla
from ..xla import window as xla_window
from . import attention_trial, decode_attention, flash
from .mosaic import Comparison


def serves(queries: Array, rings: KvPool) -> bool:
    return rings.keys.shape[1] % PAGE == 0 and decode_attention.serves(queries, rings)


@partial(jax.jit, static_argnames="interpret")  # so that the layers share one lowering
def window_attention(
    queries: Array, rings: KvPool, own: KvPool, lanes: Array, starts: Array, *, interpret: bool
) -> Array:
    """As `Kernels.window_attention`."""
    _, count, heads, _, dim = queries.shape
    lane_count, window, _, _ = rings.keys.shape
    ring_pages = window // PAGE
    pool = KvPool(*(ring.reshape(-1, PAGE, heads, dim) for ring in rings))
    is_real = lanes < lane_count
    table = jnp.where(is_real, lanes, 0)[:, None] * ring_pages + jnp.arange(ring_pages)
    lengths = jnp.where(is_real, jnp.minimum(starts, window), 0)
    with jax.named_scope("window_attention"):
        past = decode_attention.attend_rows(
            queries, pool, table, starts, lengths, window=window, interpret=interpret
        )
    past_output = flash.from_tiles(past.outputs, queries.shape)
    past_log_total = flash.from_tiles(past.log_totals[..., None], (*queries.shape[:-1], 1))

    own_output, own_log_total = xla.attend(
        xla.scale_queries(queries, jnp.bfloat16),
        from_bits(own.keys),
        from_bits(own.values),
        jnp.tri(count, dtype=bool)[None],
    )
    share = lax.logistic(own_log_total - past_log_total * math.log(2))
    return past_output + share * (own_output - past_output)


def trial(spec: ModelSpec, dtype: str, *, interpret: bool) -> list[Comparison]:
    """A ring that has wrapped, one that is partly written and a row of padding."""
    if dtype != "bfloat16":
        return []
    comparisons = []
    for kv_heads, group, dim, window in attention_trial.heads_of(spec):
        if not window:
            continue
        lanes = jnp.array([1, 0, NO_LANE])
        starts = jnp.array([3 * window - 3, 5, 0])
        tokens = attention_trial.random(1, 2, 2, window, kv_heads, dim)
        rings = KvPool(*jnp.asarray(tokens.view(np.uint16)))
        written = np.array([5, window])
        spoiled = KvPool(*(jnp.asarray(attention_trial.stored(each, written)) for each in tokens))
        for count in (1, decode_attention.MOST_TOKENS):
            queries = attention_trial.random_queries(3, count, kv_heads, group, dim)
            if not serves(queries, rings):
                continue
            own_tokens = attention_trial.random(2, 2, 3, count, kv_heads, dim)
            own = KvPool(*jnp.asarray(own_tokens.view(np.uint16)))
            ours = window_attention(queries, spoiled, own, lanes, starts, interpret=interpret)
            expected = jax.jit(xla_window.window_attention)(queries, rings, own, lanes, starts)
            comparisons.append(Comparison(ours, expected, attention_trial.TOLERANCE))
    return comparisons
