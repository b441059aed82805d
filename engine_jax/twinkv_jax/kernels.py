"""The heavy operations, in plain XLA. A kernel tuned for one device belongs behind these names.

Shapes: B rows, T new tokens, H heads, G query heads per KV head, D head size (K and V for the
delta rule's keys and values), S tokens in a block of pages.
"""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from .cache import PAGE, KvPool, from_bits

# Without "highest", CUDA multiplies float32 in TF32. It changes nothing for bfloat16.
einsum = partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)

_DELTA_CHUNK = 64


def matmul(x: Array, weight: Array) -> Array:
    """`x [..., in]` by `weight [out, in]`, accumulated in float32."""
    flat = x.reshape(-1, x.shape[-1]).astype(weight.dtype)
    default = partial(einsum, "ti,oi->to")
    product = lax.platform_dependent(flat, weight, cpu=_weight_first, default=default)
    return jnp.reshape(product, (*x.shape[:-1], -1))


def _weight_first(x: Array, weight: Array) -> Array:
    """For a few tokens this order is three times as fast on a CPU. XLA would swap it back."""
    barrier: Callable[[Array], Array] = lax.optimization_barrier
    return barrier(einsum("oi,it->ot", weight, barrier(x.T))).T


def paged_attention(
    queries: Array, pool: KvPool, table: Array, positions: Array, lengths: Array, block: int
) -> Array:
    """Causal attention of `queries [B,T,H,G,D]` over each row's first `lengths` cached tokens.

    It walks the live pages `block` tokens at a time with an online softmax, so time follows the
    live length and memory follows neither that nor the size of the pool.
    """
    rows, count, heads, group, dim = queries.shape
    dtype = from_bits(pool.keys[:0]).dtype
    scaled = (queries * dim**-0.5).astype(dtype).transpose(0, 2, 3, 1, 4)

    def attend(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, output = carry
        pages = lax.dynamic_slice_in_dim(table, index * (block // PAGE), block // PAGE, axis=1)
        keys, values = (
            from_bits(part.at[pages].get(mode="clip")).reshape(rows, block, heads, dim)
            for part in pool
        )
        places = index * block + jnp.arange(block)
        live = places < lengths[:, None]
        # Past its length a page holds any bits, NaN among them, which a zero weight cannot hide.
        values = jnp.where(live[:, :, None, None], values, 0)
        seen = live[:, None] & (places <= positions[:, :, None])
        scores = jnp.where(seen[:, None, None], einsum("bhgtd,bshd->bhgts", scaled, keys), -1e30)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        output = output * fade + einsum("bhgts,bshd->bhgtd", weights.astype(dtype), values)
        return new_peak, total * fade + weights.sum(-1, keepdims=True), output

    zeros = jnp.zeros((rows, heads, group, count, 1))
    blocks = jnp.maximum((lengths.max() + block - 1) // block, 1)
    _, total, output = lax.fori_loop(
        0, blocks, attend, (zeros - 1e30, zeros, jnp.zeros(scaled.shape))
    )
    return jnp.transpose(output / total, (0, 3, 1, 2, 4))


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
