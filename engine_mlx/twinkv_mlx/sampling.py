"""Sampling on the device. It builds only the stages that a request asks for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx

from twinkv_common.engine import Sample, Sampling


class Sampler:
    def __init__(
        self, settings: Sampling, vocab: int, prompt: Sequence[int], reply: Sequence[int]
    ) -> None:
        self._settings, self._drawn = settings, len(reply)
        self._bias = _dense(settings.logit_bias, vocab)
        self._counts = _dense(Counter(reply), vocab)
        self._in_prompt = (
            _dense(Counter(prompt if settings.repetition_penalty != 1 else ()), vocab) > 0
        )

    def draw(self, logits: mx.array, mask: bytes | None) -> dict[str, mx.array]:
        """Unevaluated arrays, for `finish` once they are computed."""
        s = self._settings
        adjusted = self._adjust(logits)
        if mask is not None:
            packed = mx.array(memoryview(mask))  # type: ignore[arg-type]
            bits = (packed[:, None] >> mx.arange(8, dtype=mx.uint8)) & 1
            adjusted = mx.where(bits.reshape(-1)[: logits.size], adjusted, -mx.inf)
        token = self._pick(adjusted)
        self._drawn += 1
        drawn = {"token": token}
        if s.repetition_penalty != 1 or s.presence_penalty or s.frequency_penalty:
            self._counts = drawn["counts"] = self._counts.at[token].add(1)
        if s.logprobs is not None:
            values = logits - mx.logsumexp(logits)
            drawn["logprob"] = values[token]
        if s.logprobs:
            count = min(s.logprobs, logits.size)
            ids = mx.argpartition(-values, count - 1)[:count]
            drawn["ids"] = ids[mx.argsort(-values[ids])]
            drawn["best"] = values[drawn["ids"]]
        if s.keep_logits:
            drawn["logits"] = logits
        return drawn

    def _adjust(self, logits: mx.array) -> mx.array:
        s = self._settings
        if s.repetition_penalty != 1:
            penalised = mx.where(
                logits > 0, logits / s.repetition_penalty, logits * s.repetition_penalty
            )
            logits = mx.where(self._in_prompt | (self._counts > 0), penalised, logits)
        if s.presence_penalty or s.frequency_penalty:
            logits = (
                logits
                - s.presence_penalty * (self._counts > 0)
                - s.frequency_penalty * self._counts
            )
        return logits + self._bias if s.logit_bias else logits

    def _pick(self, logits: mx.array) -> mx.array:
        s = self._settings
        if s.temperature == 0:
            return mx.argmax(logits)
        scaled = (logits - logits.max()) / s.temperature
        odds = mx.exp(scaled)  # the likeliest token has 1
        if 0 < s.top_k < odds.size:
            odds = mx.where(odds >= mx.topk(odds, s.top_k).min(), odds, 0)
        if s.top_p < 1:
            falling = -mx.sort(-odds)
            last = (mx.cumsum(falling) < s.top_p * odds.sum()).sum()
            odds = mx.where(odds >= falling[mx.minimum(last, odds.size - 1)], odds, 0)
        allowed = (odds > 0) & (odds >= s.min_p)
        noise = _gumbel(s.noise_key(self._drawn), odds.size)
        return mx.argmax(mx.where(allowed, scaled + noise, -mx.inf))


def finish(drawn: Mapping[str, mx.array]) -> Sample:
    host: dict[str, Any] = {k: v.tolist() for k, v in drawn.items() if k != "counts"}
    alternatives = list(zip(host.get("ids", ()), host.get("best", ()), strict=True))
    return Sample(host["token"], host.get("logprob"), alternatives, host.get("logits", ()))


def _dense(values: Mapping[int, float], vocab: int) -> mx.array:
    dense = mx.zeros(vocab, mx.float32)
    if values:
        dense[mx.array(list(values))] = mx.array(list(values.values()), mx.float32)
    return dense


def _gumbel(key: tuple[int, int], size: int) -> mx.array:
    """Noise from a hash of the key and the token id: the JAX engine draws the very same."""
    x = mx.arange(size, dtype=mx.uint32)
    for word in key:
        x = x ^ mx.array(word, mx.uint32)
        x = (x ^ (x >> 16)) * mx.array(0x85EBCA6B, mx.uint32)
        x = (x ^ (x >> 13)) * mx.array(0xC2B2AE35, mx.uint32)
        x = x ^ (x >> 16)
    return -mx.log(-mx.log(((x >> 9).astype(mx.float32) + 0.5) / 2**23))
