"""Sampling on the device, one lane at a time, so that it compiles once for every batch size."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from twinkv_common.engine import MAX_ALTERNATIVES, Sample, Sampling


class _State(NamedTuple):
    settings: Array  # the numbers that `_draw` unpacks
    bias: Array  # [vocab]
    in_prompt: Array  # [vocab]
    counts: Array  # [vocab], of the reply's tokens


class Sampler:
    def __init__(
        self, s: Sampling, vocab: int, prompt: Sequence[int], reply: Sequence[int]
    ) -> None:
        self._settings, self._drawn = s, len(reply)
        self._any_token = jax.device_put(np.full(-(-vocab // 8), 255, np.uint8))
        numbers = [s.temperature, s.top_k, s.top_p, s.min_p]
        numbers += [s.repetition_penalty, s.presence_penalty, s.frequency_penalty]
        bias, in_prompt = np.zeros(vocab, np.float32), np.zeros(vocab, bool)
        bias[list(s.logit_bias)] = list(s.logit_bias.values())
        if s.repetition_penalty != 1:
            in_prompt[list(prompt)] = True
        counts = np.bincount(np.array(reply, np.int32), minlength=vocab).astype(np.float32)
        self._state = _State(
            *jax.device_put([np.array(numbers, np.float32), bias, in_prompt, counts])
        )

    def draw(self, logits: Array, mask: bytes | None) -> tuple[Any, ...]:
        """Arrays on the device, for `finish` once they are on the host."""
        key = np.array(self._settings.noise_key(self._drawn), np.uint32)
        allowed = np.frombuffer(mask, np.uint8, len(self._any_token)) if mask else self._any_token
        token, self._state = _draw(logits, self._state, key, allowed)
        self._drawn += 1
        scores = None if self._settings.logprobs is None else _logprobs(logits, token)
        return token, scores, logits if self._settings.keep_logits else None

    def finish(self, token: Any, scores: Any, logits: Any) -> Sample:
        sample = Sample(int(token), logits=() if logits is None else logits.tolist())
        if not scores:
            return sample
        best = list(zip(scores[2].tolist(), scores[1].tolist(), strict=True))
        return sample._replace(
            logprob=float(scores[0]), alternatives=best[: self._settings.logprobs]
        )


@partial(jax.jit, donate_argnames="state")
def _draw(logits: Array, state: _State, key: Array, mask: Array) -> tuple[Array, _State]:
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
def _logprobs(logits: Array, token: Array) -> tuple[Array, Array, Array]:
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
