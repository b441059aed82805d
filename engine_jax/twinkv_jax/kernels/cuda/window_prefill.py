"""Attention of a chunk of a prompt over a sliding window, which writes no scores to memory.

Each row's ring and its own tokens are copied, in order, to a few pages for the prefill kernel.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from twinkv_common.model.sizing import round_up
from twinkv_common.model.spec import ModelSpec

from ...cache.pool import PAGE, KvPool
from ..xla.attention import with_sinks
from . import attention_trial, decode_attention, flash, prefill_attention
from .mosaic import Comparison

serves = prefill_attention.serves


@partial(jax.jit, static_argnames="interpret")  # so that the layers share one lowering
def window_prefill(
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
    rows, count, heads, _, dim = queries.shape
    window = rings.keys.shape[1]
    earlier = jnp.minimum(starts, window)
    # Each place in the pages, as a position that counts from the row's first query.
    offsets = jnp.arange(round_up(window + count, PAGE)) - earlier[:, None]

    def in_pages(ring: Array, tokens: Array) -> Array:
        old = ring.at[lanes[:, None], (starts[:, None] + offsets) % window].get(mode="clip")
        new = tokens.at[jnp.arange(rows)[:, None], jnp.maximum(offsets, 0)].get(mode="clip")
        return jnp.where(offsets[..., None, None] < 0, old, new).reshape(-1, PAGE, heads, dim)

    pool = KvPool(*map(in_pages, rings, own))
    table = jnp.arange(len(pool.keys)).reshape(rows, -1)
    with jax.named_scope("window_prefill"):
        merged = prefill_attention.attend_tiles(
            queries, pool, table, earlier, earlier + count, window=window, interpret=interpret
        )
    return with_sinks(*flash.from_tiles(merged, queries.shape), sinks)


def trial(spec: ModelSpec, dtype: str, *, interpret: bool) -> list[Comparison]:
    """The shortest chunk, and one of several pages."""
    kernel = partial(window_prefill, interpret=interpret)
    counts = (decode_attention.MOST_TOKENS + 1, 2 * PAGE + 5)
    return attention_trial.compare_windowed(spec, dtype, kernel, serves, counts)
