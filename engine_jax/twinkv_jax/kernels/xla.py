"""The heavy operations in plain XLA, which runs on any device."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from ..cache import PAGE, KvPool, from_bits
from ..packed import Matrix, Packed, unpack

# Without "highest", CUDA multiplies float32 in TF32. It changes nothing for bfloat16.
einsum = partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)

UNSEEN = -1e30
_DELTA_CHUNK = 64


def matmul(x: Array, weight: Matrix, weight_first: bool) -> Array:
    if isinstance(weight, Packed):
        if len(x) == 1:  # one fused pass, with no unpacked copy
            return (unpack(weight) * x).sum(-1)[None]
        weight = unpack(weight).astype(weight.scales.dtype)
    x = x.astype(weight.dtype)
    if not weight_first:
        return einsum("ti,oi->to", x, weight)
    # For a few tokens this order is three times as fast on a CPU. XLA would swap it back.
    barrier: Callable[[Array], Array] = lax.optimization_barrier
    return barrier(einsum("oi,it->ot", weight, barrier(x.T))).T


def attend(queries: Array, keys: Array, values: Array, seen: Array) -> tuple[Array, Array]:
    """Attention of scaled queries over one block, and the log of the softmax's total."""
    scores = jnp.where(seen[:, None, :, None], einsum("bthgd,bshd->bhtgs", queries, keys), UNSEEN)
    peak = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    output = einsum("bhtgs,bshd->bhtgd", weights.astype(values.dtype), values) / total
    return output.swapaxes(1, 2), (peak + jnp.log(total)).swapaxes(1, 2)


def paged_attention(
    queries: Array,
    pool: KvPool,
    table: Array,
    starts: Array,
    lengths: Array,
    block: int,
    attend: Callable[[Array, Array, Array, Array], tuple[Array, Array]],
) -> Array:
    """Walks the live pages `block` tokens at a time, and merges each block's attention.

    So time follows the live length, and memory follows neither that nor the size of the pool.
    """
    rows, count, heads, _, dim = queries.shape
    scaled = (queries * dim**-0.5).astype(from_bits(pool.keys[:0]).dtype)
    positions = starts[:, None] + jnp.arange(count)

    def merge(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        output, log_total = carry
        pages = lax.dynamic_slice_in_dim(table, index * (block // PAGE), block // PAGE, axis=1)
        places = index * block + jnp.arange(block)
        live = places < lengths[:, None]
        # Past its length a page holds any bits, NaN among them, which a zero weight cannot hide.
        keys, values = (
            jnp.where(
                live[:, :, None, None],
                from_bits(part.at[pages].get(mode="clip")).reshape(rows, block, heads, dim),
                0,
            )
            for part in pool
        )
        seen = live[:, None] & (places <= positions[:, :, None])
        more, log_more = attend(scaled, keys, values, seen)
        share = lax.logistic(log_more - log_total)
        return output + share * (more - output), jnp.logaddexp(log_total, log_more)

    blocks = jnp.maximum((lengths.max() + block - 1) // block, 1)
    nothing = jnp.zeros_like(queries), jnp.full_like(queries[..., :1], UNSEEN)
    output: Array = lax.fori_loop(0, blocks, merge, nothing)[0]
    return output


def delta_rule(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: Array
) -> tuple[Array, Array]:
    """The gated delta rule from `state [B,H,K,V]`: outputs `[B,T,H,V]`, and the new state.

    `q`, `k` are `[B,T,H,K]`; `log_decay`, `beta` are `[B,T,H]`, and both 0 on padding.
    """
    rows, count, heads, _ = q.shape
    if count == 1:
        key = k[:, 0, :, :, None]
        state = state * jnp.exp(log_decay[:, 0, :, None, None])
        update = beta[:, 0, :, None] * (v[:, 0] - (key * state).sum(2))
        state = state + key * update[:, :, None]
        return (q[:, 0, :, :, None] * state).sum(2)[:, None], state

    size = math.gcd(count, _DELTA_CHUNK)

    def chunked(x: Array) -> Array:  # to [chunks, B, H, size, ...]
        return x.reshape(rows, -1, size, heads, *x.shape[3:] or (1,)).transpose(1, 0, 3, 2, 4)

    q, k, v, beta = map(chunked, (q, k, v, beta))
    decay = chunked(log_decay).cumsum(-2)  # from the chunk's start through each token
    causal = jnp.tri(size, dtype=bool)
    between = jnp.exp(jnp.where(causal, decay - decay.mT, -jnp.inf))
    # Each token's update depends on those before it in its chunk: a unit triangular system.
    # It is linear in the state at the chunk's start, so all chunks are solved at once.
    solved = lax.linalg.triangular_solve(
        einsum("...ik,...jk->...ij", beta * k, k) * between,
        jnp.concatenate([beta * v, beta * k * jnp.exp(decay)], -1),
        left_side=True,
        lower=True,
        unit_diagonal=True,
    )
    mixing = einsum("...ik,...jk->...ij", q, k) * between
    last = decay[..., -1:, :]

    def cross(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        fresh, recalled, reads, mixes, writes, fade = chunk
        updates = fresh - einsum("bhik,bhkv->bhiv", recalled, state)
        output = einsum("bhik,bhkv->bhiv", reads, state) + einsum("bhij,bhjv->bhiv", mixes, updates)
        return state * fade + einsum("bhik,bhiv->bhkv", writes, updates), output

    parts = jnp.split(solved, [v.shape[-1]], -1)
    state, outputs = lax.scan(
        cross, state, (*parts, q * jnp.exp(decay), mixing, k * jnp.exp(last - decay), jnp.exp(last))
    )
    return outputs.transpose(1, 0, 3, 2, 4).reshape(rows, count, heads, -1), state
