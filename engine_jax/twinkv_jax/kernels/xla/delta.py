"""The gated delta rule, for one token or in chunks."""

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .einsum import einsum

_DELTA_CHUNK = 64


class DeltaInputs(NamedTuple):
    """What the gated delta rule takes for each token. Neighbouring heads may share a key head."""

    q: Array  # [B, T, key heads, K]
    k: Array  # [B, T, key heads, K]
    v: Array  # [B, T, H, V]
    log_decay: Array  # [B, T, H]
    beta: Array  # [B, T, H]

    def keeping(self, counts: Array) -> "DeltaInputs":
        """Only the first `counts [B]` tokens of each row then change the state."""
        is_real = (jnp.arange(self.v.shape[1]) < counts[:, None])[..., None]
        return self._replace(
            log_decay=jnp.where(is_real, self.log_decay, 0), beta=jnp.where(is_real, self.beta, 0)
        )

    def ungrouped(self) -> "DeltaInputs":
        """With a query and a key for each head."""
        group = self.v.shape[2] // self.k.shape[2]
        return self._replace(q=jnp.repeat(self.q, group, 2), k=jnp.repeat(self.k, group, 2))


def delta_rule(inputs: DeltaInputs, state: Array) -> tuple[Array, Array]:
    """The gated delta rule from `state [B,H,K,V]`: the outputs `[B,T,H,V]`, and the new state."""
    inputs = inputs.ungrouped()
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
    solved = lax.platform_dependent(
        einsum("...ik,...jk->...ij", beta * k, k) * between,
        jnp.concatenate([beta * v, beta * k * jnp.exp(from_start)], -1),
        cpu=partial(lax.linalg.triangular_solve, left_side=True, lower=True, unit_diagonal=True),
        # For a GPU, XLA would launch kernels for each row of the triangle.
        default=lambda triangle, right: _multiply(invert_unit_lower(triangle), right),
    )
    return _Chunk(
        fresh=solved[..., :value_dim],
        recall=solved[..., value_dim:],
        queries=q * jnp.exp(from_start),
        scores=einsum("...ik,...jk->...ij", q, k) * between,
        keys=k * jnp.exp(overall - from_start),
        decay=jnp.exp(overall),
    )


def invert_unit_lower(triangle: Array) -> Array:
    """The inverse of the matrix that is `triangle` below its diagonal, 1 on it and 0 above.

    It doubles the size of the inverted blocks on the diagonal: `[[A, 0], [C, B]]` has the inverse
    `[[A', 0], [-B' C A', B']]`, where `'` inverts.
    """
    tokens = jnp.arange(triangle.shape[-1])
    # Two tokens first share a block when its size passes the highest bit in which they differ.
    apart = tokens[:, None] ^ tokens
    triangle = jnp.tril(triangle, -1)
    inverse = jnp.where(apart == 1, -triangle, apart == 0)
    size = 2
    while size < len(tokens):
        corners = jnp.where(apart // size == 1, triangle, 0)
        inverse -= _multiply(_multiply(inverse, corners), inverse)
        size *= 2
    return inverse


def _multiply(left: Array, right: Array) -> Array:
    return einsum("...ij,...jk->...ik", left, right)


def _cross_chunk(state: Array, chunk: _Chunk) -> tuple[Array, Array]:
    updates = chunk.fresh - einsum("bhik,bhkv->bhiv", chunk.recall, state)
    from_state = einsum("bhik,bhkv->bhiv", chunk.queries, state)
    from_chunk = einsum("bhij,bhjv->bhiv", chunk.scores, updates)
    state = state * chunk.decay + einsum("bhik,bhiv->bhkv", chunk.keys, updates)
    return state, from_state + from_chunk
