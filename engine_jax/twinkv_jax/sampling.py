"""Sampling on the device, one lane at a time, so that it compiles once for every batch size."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from twinkv_common.engine import MAX_ALTERNATIVES, Sampling


class SamplerState(NamedTuple):
    settings: Array  # the numbers that `draw` unpacks
    bias: Array  # [vocab]
    in_prompt: Array  # [vocab]
    counts: Array  # [vocab], of the reply's tokens


def sampler_state(
    s: Sampling, vocab: int, prompt: Sequence[int], reply: Sequence[int]
) -> SamplerState:
    settings = [s.temperature, s.top_k, s.top_p, s.min_p]
    settings += [s.repetition_penalty, s.presence_penalty, s.frequency_penalty]
    bias, in_prompt = np.zeros(vocab, np.float32), np.zeros(vocab, bool)
    bias[list(s.logit_bias)] = list(s.logit_bias.values())
    if s.repetition_penalty != 1:
        in_prompt[list(prompt)] = True
    counts = np.bincount(np.array(reply, np.int32), minlength=vocab).astype(np.float32)
    return SamplerState(*jax.device_put([np.array(settings, np.float32), bias, in_prompt, counts]))


@partial(jax.jit, donate_argnames="state")
def draw(logits: Array, state: SamplerState, key: Array, mask: Array) -> tuple[Array, SamplerState]:
    temperature, top_k, top_p, min_p, repetition, presence, frequency = state.settings
    in_reply = state.counts > 0
    penalised = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(state.in_prompt | in_reply, penalised, logits)
    logits = logits - presence * in_reply - frequency * state.counts + state.bias
    logits = jnp.where(jnp.unpackbits(mask, count=len(logits), bitorder="little"), logits, -jnp.inf)

    def at_random() -> Array:
        scaled = (logits - logits.max()) / temperature
        odds = jnp.exp(scaled)  # the likeliest token has 1
        odds = lax.cond(
            top_k > 0, lambda: _keep_top(odds, jnp.ones_like(odds), top_k), lambda: odds
        )
        odds = lax.cond(top_p < 1, lambda: _keep_top(odds, odds, top_p * odds.sum()), lambda: odds)
        allowed = (odds > 0) & (odds >= min_p)
        return jnp.where(allowed, scaled + _gumbel(key, len(logits)), -jnp.inf).argmax()

    token = lax.cond(temperature > 0, at_random, logits.argmax)
    return token, state._replace(counts=state.counts.at[token].add(1))


@jax.jit
def logprobs(logits: Array, token: Array) -> tuple[Array, Array, Array]:
    """The token's logprob, then the likeliest tokens' logprobs and ids."""
    values = jax.nn.log_softmax(logits)
    best, ids = lax.top_k(values, min(MAX_ALTERNATIVES, len(values)))
    return values[token], best, ids


def _keep_top(odds: Array, worth: Array, enough: Array) -> Array:
    """Zero all but the highest odds whose `worth` adds up to `enough`, ties included.

    Positive floats order as their bits do, so the cut is found bit by bit, with no sort.
    """
    bits = lax.bitcast_convert_type(odds, jnp.int32)

    def refine(step: Array, cut: Array) -> Array:
        higher = cut | (1 << (29 - step))
        kept = jnp.where(bits >= higher, worth, 0).sum()
        return jnp.where((kept >= enough) & (kept > 0), higher, cut)

    return jnp.where(bits >= lax.fori_loop(0, 30, refine, jnp.int32(0)), odds, 0)


def _gumbel(key: Array, size: int) -> Array:
    """Noise from a hash of the key and the token id: the MLX engine draws the very same."""
    x = jnp.arange(size, dtype=jnp.uint32)
    for word in key:
        x = x ^ word
        x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
        x = x ^ (x >> 16)
    return -jnp.log(-jnp.log(((x >> 9) + 0.5) / 2**23))
