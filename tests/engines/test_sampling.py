"""Each engine's sampler against the distribution that its settings define."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.models import BACKENDS, cold, empty_engine
from twinkv_common.engine import Row, Sampling, run_step

PROMPT = [3, 9, 27]


def draws(backend, settings, seeds, reply=(), steps=1):
    engine, _ = empty_engine(backend, "qwen3")
    samples = []
    for seed in seeds:
        sequence = engine.open(None, 0, 64)
        engine.start(0, sequence, None, replace(settings, seed=seed), PROMPT, reply)
        for step in range(steps):
            samples += run_step(engine, [Row(0, [samples[-1].token] if step else PROMPT, True)])[0]
        engine.release(sequence)
    return samples


def softmax(logits):
    odds = np.exp(logits - logits.max())
    return odds / odds.sum()


def expected(logits, s, reply):
    logits, counts = np.array(logits), np.bincount(np.array(reply, int), minlength=len(logits))
    for token in {*PROMPT, *reply}:
        logits[token] *= 1 / s.repetition_penalty if logits[token] > 0 else s.repetition_penalty
    logits -= s.presence_penalty * (counts > 0) + s.frequency_penalty * counts
    for token, bias in s.logit_bias.items():
        logits[token] += bias
    logits /= s.temperature or 1e-9
    order = np.argsort(-logits)
    logits[order[s.top_k or len(order) :]] = -np.inf
    falling = softmax(logits)[order]
    logits[order[np.cumsum(falling) - falling >= s.top_p]] = -np.inf
    logits[softmax(logits) < s.min_p * softmax(logits).max()] = -np.inf
    return softmax(logits)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "settings",
    [
        Sampling(temperature=0.5),
        Sampling(top_k=3),
        Sampling(top_k=10, top_p=0.6),
        Sampling(min_p=0.4),
        Sampling(top_k=5, logit_bias={7: 4.0, 8: 3.0}),
        Sampling(temperature=0.4, repetition_penalty=3),
        Sampling(temperature=0.4, presence_penalty=0.5, frequency_penalty=-0.5),
    ],
    ids=["temperature", "top_k", "top_p", "min_p", "bias", "repetition", "presence"],
)
def test_draws_follow_the_distribution(backend, settings):
    logits = cold(empty_engine(backend, "qwen3")[0], PROMPT)
    first, second = np.argsort(logits)[-2:].tolist()
    reply, count = [first, first, first, second], 400
    chances = expected(logits, settings, reply)
    tokens = [sample.token for sample in draws(backend, settings, range(count), reply)]
    seen = np.bincount(tokens, minlength=len(chances))
    assert not seen[chances == 0].any()
    assert (
        np.abs(seen - count * chances) <= 4 * np.sqrt(count * chances * (1 - chances)) + 2
    ).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_narrowest_settings_are_greedy(backend):
    best = np.argmax(cold(empty_engine(backend, "qwen3")[0], PROMPT))
    for narrow in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}):
        assert {s.token for s in draws(backend, Sampling(**narrow), range(8))} == {best}


@pytest.mark.parametrize("backend", BACKENDS)
def test_penalties_count_the_tokens_as_they_are_drawn(backend):
    samples = draws(backend, Sampling(temperature=0, presence_penalty=50), [0], steps=40)
    assert len({sample.token for sample in samples}) == 40


@pytest.mark.parametrize("backend", BACKENDS)
def test_logprobs_are_the_models_own(backend):
    logprobs = np.log(softmax(np.array(cold(empty_engine(backend, "qwen3")[0], PROMPT))))
    [sample] = draws(backend, Sampling(temperature=0.3, logit_bias={7: 100}, logprobs=3), [0])
    assert (sample.token, sample.logprob) == (7, pytest.approx(logprobs[7], abs=1e-4))
    best = np.argsort(-logprobs)[:3]
    assert sample.alternatives == [(t, pytest.approx(logprobs[t], abs=1e-4)) for t in best]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "settings", [Sampling(temperature=0), Sampling(top_k=5, top_p=0.9, min_p=0.1)]
)
def test_a_mask_wins_over_every_setting(backend, settings):
    engine, _ = empty_engine(backend, "qwen3")
    engine.start(
        0, engine.open(None, 0, 64), None, replace(settings, logit_bias={7: 100}), PROMPT, []
    )
    for token in (0, 9, 31, 32, 63):
        [[sample]] = run_step(
            engine, [Row(0, PROMPT, True)], {0: [(1 << token).to_bytes(8, "little")]}
        )
        assert sample.token == token


def test_a_seed_gives_the_same_tokens_on_both_engines():
    samples = (draws(backend, Sampling(top_p=0.9), [1, 2], steps=30) for backend in BACKENDS)
    jax, mlx = ([sample.token for sample in each] for each in samples)
    assert jax == mlx
    assert jax[:30] != jax[30:]
