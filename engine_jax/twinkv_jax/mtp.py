"""Qwen3.5's MTP head: one attention layer that guesses the token after next.

Its KV at position t is made from the hidden vector at t - 1 and the token at t, so that like all
other KV it depends on no later token.
"""

import jax.numpy as jnp
from jax import Array, lax

from twinkv_common.model.spec import ModelSpec

from .cache import Carry, KvPool
from .kernels import Kernels
from .mesh import program
from .model import Batch, attention_layer, last_hidden, rms_norm
from .weights import Weights


@program(static="spec kernels", donate="pool")
def follow(
    spec: ModelSpec,
    kernels: Kernels,
    w: Weights,
    pool: KvPool,
    carry: Carry,
    tokens: Array,
    x: Array,
    batch: Batch,
) -> tuple[KvPool, Array]:
    """Write the head's KV for a step whose last layer gave `x`. Also returns `x`, normed."""
    hidden = rms_norm(x, w.norm, spec.norm_eps)
    before = jnp.concatenate([_carried(carry, batch), hidden[:, :-1]], 1)
    return _head(spec, kernels, w, pool, before, tokens, batch)[1], hidden


@program(donate="carry")
def carry_on(carry: Carry, hidden: Array, batch: Batch) -> Carry:
    last = last_hidden(hidden, batch.counts)[:, 0]
    return Carry(carry.hidden.at[batch.lanes].set(last, mode="drop"))


@program(static="spec kernels count", donate="pool")
def guess(
    spec: ModelSpec,
    kernels: Kernels,
    count: int,
    w: Weights,
    pool: KvPool,
    carry: Carry,
    tokens: Array,
    batch: Batch,
) -> tuple[KvPool, Array]:
    """`[B, count]` guesses. The KV that this writes past a sequence's end is overwritten."""

    def one(
        state: tuple[KvPool, Array, Array], ahead: Array
    ) -> tuple[tuple[KvPool, Array, Array], Array]:
        pool, hidden, tokens = state
        hidden, pool = _head(
            spec, kernels, w, pool, hidden, tokens, batch._replace(starts=batch.starts + ahead)
        )
        tokens = kernels.logits(hidden, w.head).argmax(-1)
        return (pool, hidden, tokens), tokens[:, 0]

    (pool, _, _), guesses = lax.scan(one, (pool, _carried(carry, batch), tokens), jnp.arange(count))
    return pool, guesses.T


def _carried(carry: Carry, batch: Batch) -> Array:
    return carry.hidden.at[batch.lanes].get(mode="clip")[:, None]


def _head(
    spec: ModelSpec,
    kernels: Kernels,
    w: Weights,
    pool: KvPool,
    hidden: Array,
    tokens: Array,
    batch: Batch,
) -> tuple[Array, KvPool]:
    embedded = kernels.embed(w.embedding, tokens)
    embedded = rms_norm(embedded, w.mtp["pre_fc_norm_embedding.weight"], spec.norm_eps)
    hidden = rms_norm(hidden, w.mtp["pre_fc_norm_hidden.weight"], spec.norm_eps)
    x = kernels.matmul(jnp.concatenate([embedded, hidden], -1), w.mtp["fc.weight"])
    x, pool = attention_layer(spec, kernels, w.mtp, pool, x, batch)
    return rms_norm(x, w.mtp["norm.weight"], spec.norm_eps), pool
