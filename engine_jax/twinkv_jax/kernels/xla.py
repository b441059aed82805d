"""The heavy operations in plain XLA, which runs on any device."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ..cache.pool import PAGE, KvPool, float_type, from_bits
from ..weights.packed import Matrix, Packed, unpack

# Without "highest", CUDA multiplies float32 in TF32. It changes nothing for bfloat16.
einsum = partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)

UNSEEN = -1e30  # the score of a key that a query may not see
_DELTA_CHUNK = 64

Attend = Callable[[Array, Array, Array, Array], tuple[Array, Array]]


def matmul(x: Array, weight: Matrix, weight_first: bool) -> Array:
    if isinstance(weight, Packed):
        if len(x) == 1:  # XLA fuses this into one pass, with no unpacked copy
            return (unpack(weight) * x).sum(-1)[None]
        weight = unpack(weight).astype(weight.scales.dtype)
    x = x.astype(weight.dtype)
    if not weight_first:
        return einsum("ti,oi->to", x, weight)
    # For a few tokens this order is three times as fast on a CPU. XLA would swap it back.
    barrier: Callable[[Array], Array] = lax.optimization_barrier
    return barrier(einsum("oi,it->ot", weight, barrier(x.T))).T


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


def paged_attention(
    queries: Array,
    pool: KvPool,
    table: Array,
    starts: Array,
    lengths: Array,
    *,
    block: int,
    attend: Attend,
) -> Array:
    """Walk the live pages `block` tokens at a time, and merge each block's attention.

    So time follows the live length, and memory follows neither that nor the size of the pool.
    """
    rows, count, heads, _, dim = queries.shape
    scaled = scale_queries(queries, float_type(pool.keys))
    query_positions = starts[:, None] + jnp.arange(count)
    block_pages = block // PAGE

    def read_block(stored: Array, pages: Array, live: Array) -> Array:
        tokens = from_bits(stored.at[pages].get(mode="clip")).reshape(rows, block, heads, dim)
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

    blocks = jnp.maximum((lengths.max() + block - 1) // block, 1)
    empty = (jnp.zeros_like(queries), jnp.full_like(queries[..., :1], UNSEEN))
    output: Array
    output, _ = lax.fori_loop(0, blocks, merge_block, empty)
    return output


class DeltaInputs(NamedTuple):
    """What the gated delta rule takes for each token. On padding the last two are 0."""

    q: Array  # [B, T, H, K]
    k: Array  # [B, T, H, K]
    v: Array  # [B, T, H, V]
    log_decay: Array  # [B, T, H]
    beta: Array  # [B, T, H]


def delta_rule(inputs: DeltaInputs, state: Array) -> tuple[Array, Array]:
    """The gated delta rule from `state [B,H,K,V]`: the outputs `[B,T,H,V]`, and the new state."""
    rows, count, heads, _ = inputs.q.shape
    if count == 1:
        return _delta_token(inputs, state)
    state, outputs = lax.scan(_cross_chunk, state, _solve_chunks(inputs))
    return outputs.transpose(1, 0, 3, 2, 4).reshape(rows, count, heads, -1), state


def _delta_token(inputs: DeltaInputs, state: Array) -> tuple[Array, Array]:
    query = inputs.q[:, 0, :, :, None]
    key = inputs.k[:, 0, :, :, None]
    state = state * jnp.exp(inputs.log_decay[:, 0, :, None, None])
    update = inputs.beta[:, 0, :, None] * (inputs.v[:, 0] - (key * state).sum(2))
    state = state + key * update[:, :, None]
    return (query * state).sum(2)[:, None], state


class _Chunk(NamedTuple):
    """All that can be known of a chunk of C tokens without the state at its start."""

    fresh: Array  # [B, H, C, V], each token's update if that state were zero
    recall: Array  # [B, H, C, K], times the state, is taken from those updates
    queries: Array  # [B, H, C, K], decayed from the chunk's start
    scores: Array  # [B, H, C, C], how much of each update each query reads
    keys: Array  # [B, H, C, K], decayed to the chunk's end
    decay: Array  # [B, H, 1, 1], over the whole chunk


def _solve_chunks(inputs: DeltaInputs) -> _Chunk:
    """Every chunk, stacked along a new first axis."""
    rows, count, heads, value_dim = inputs.v.shape
    size = math.gcd(count, _DELTA_CHUNK)

    def chunked(x: Array) -> Array:
        return x.reshape(rows, count // size, size, heads, -1).transpose(1, 0, 3, 2, 4)

    q, k, v, log_decay, beta = map(chunked, inputs)
    from_start = log_decay.cumsum(-2)  # the log of the decay through each token
    overall = from_start[..., -1:, :]
    between = jnp.exp(jnp.where(jnp.tri(size, dtype=bool), from_start - from_start.mT, -jnp.inf))
    # Each token's update depends on those before it in its chunk: a unit triangular system.
    # It is linear in the state at the chunk's start, so all chunks are solved at once.
    solved = lax.linalg.triangular_solve(
        einsum("...ik,...jk->...ij", beta * k, k) * between,
        jnp.concatenate([beta * v, beta * k * jnp.exp(from_start)], -1),
        left_side=True,
        lower=True,
        unit_diagonal=True,
    )
    return _Chunk(
        fresh=solved[..., :value_dim],
        recall=solved[..., value_dim:],
        queries=q * jnp.exp(from_start),
        scores=einsum("...ik,...jk->...ij", q, k) * between,
        keys=k * jnp.exp(overall - from_start),
        decay=jnp.exp(overall),
    )


def _cross_chunk(state: Array, chunk: _Chunk) -> tuple[Array, Array]:
    updates = chunk.fresh - einsum("bhik,bhkv->bhiv", chunk.recall, state)
    from_state = einsum("bhik,bhkv->bhiv", chunk.queries, state)
    from_chunk = einsum("bhij,bhjv->bhiv", chunk.scores, updates)
    state = state * chunk.decay + einsum("bhik,bhiv->bhkv", chunk.keys, updates)
    return state, from_state + from_chunk
