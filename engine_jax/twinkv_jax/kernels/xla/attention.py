"""Attention over one block of keys, and over a sequence's pages."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ...cache.kv import Pool, Stored, decode, model_type
from ...cache.pool import PAGE
from .einsum import einsum

UNSEEN = -1e30  # the score of a key that a query may not see

Attend = Callable[[Array, Array, Array, Array], tuple[Array, Array]]


def scale_queries(queries: Array, dtype: DTypeLike) -> Array:
    scaled: Array = queries * queries.shape[-1] ** -0.5
    return scaled.astype(dtype)


def attend(queries: Array, keys: Array, values: Array, seen: Array) -> tuple[Array, Array]:
    """Attention of scaled queries over one block, and the log of the softmax's total."""
    scores = jnp.where(seen[:, None, :, None], einsum("bthgd,bshd->bhtgs", queries, keys), UNSEEN)
    peak = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    output = einsum("bhtgs,bshd->bhtgd", weights.astype(values.dtype), values) / total
    log_total = peak + jnp.log(total)
    return output.swapaxes(1, 2), log_total.swapaxes(1, 2)


def with_sinks(output: Array, log_total: Array, sinks: Array | None) -> Array:
    """A result of `attend`, if each head's softmax has one more score, whose value is zero."""
    if sinks is None:
        return output
    return output * lax.logistic(log_total - sinks[..., None])


def paged_attention(
    queries: Array,
    pool: Pool,
    table: Array,
    starts: Array,
    lengths: Array,
    sinks: Array | None = None,
    *,
    block: int,
    attend: Attend,
    whole_table: bool,
) -> Array:
    """Walk the live pages `block` tokens at a time, and merge each block's attention.

    So time follows the live length, and memory follows neither that nor the size of the pool.
    A GPU would wait for the host at each turn of such a loop, so it walks the `whole_table`, which
    the host has cut to about the live length.
    """
    rows, count, heads, _, dim = queries.shape
    scaled = scale_queries(queries, model_type(pool))
    query_positions = starts[:, None] + jnp.arange(count)
    block_pages = block // PAGE

    def read_block(stored: Stored, pages: Array, live: Array) -> Array:
        gathered = jax.tree.map(lambda array: array.at[pages].get(mode="clip"), stored)
        tokens = decode(gathered).astype(scaled.dtype).reshape(rows, block, heads, dim)
        # Past its length a page holds any bits, NaN among them, which a zero weight cannot hide.
        return jnp.where(live[:, :, None, None], tokens, 0)

    def merge_block(index: Array, merged: tuple[Array, Array]) -> tuple[Array, Array]:
        output, log_total = merged
        pages = lax.dynamic_slice_in_dim(table, index * block_pages, block_pages, axis=1)
        key_positions = index * block + jnp.arange(block)
        live = key_positions < lengths[:, None]
        seen = live[:, None] & (key_positions <= query_positions[:, :, None])
        keys = read_block(pool.keys, pages, live)
        values = read_block(pool.values, pages, live)
        block_output, block_log_total = attend(scaled, keys, values, seen)
        share = lax.logistic(block_log_total - log_total)
        return output + share * (block_output - output), jnp.logaddexp(log_total, block_log_total)

    blocks: Array | int = table.shape[1] // block_pages
    if not whole_table:
        blocks = jnp.maximum((lengths.max() + block - 1) // block, 1)
    empty = (jnp.zeros_like(queries), jnp.full_like(queries[..., :1], UNSEEN))
    output, log_total = lax.fori_loop(0, blocks, merge_block, empty)
    return with_sinks(output, log_total, sinks)
