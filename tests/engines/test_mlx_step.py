"""What the MLX engine's step must not cost: copies of the cache, and waits for the device."""

from dataclasses import replace

import mlx.core as mx
import pytest

from tests.support.engine_checks import text
from tests.support.models import HYBRID, RAW, empty_engine, load_engine, source_of
from twinkv_common.engine import Row, Sampling, run_step


def begin(engine, lane, settings, capacity=64):
    prompt = text(10, lane)
    engine.start(lane, engine.open(None, 0, capacity), None, settings, prompt, [])
    return Row(lane, prompt, True)


def decode_chained(engine, steps):
    engine.launch([Row(0, [5], True)])
    for _ in range(steps):
        engine.sample({}, set())
        engine.launch([Row(0, (), True, chained=True)])
        engine.result()
    engine.sample({}, set())
    engine.result()


@pytest.mark.parametrize("mtp", [False, True])
def test_kv_is_written_in_place_while_a_step_is_unread(mtp):
    engine, limits = load_engine("mlx", HYBRID if mtp else source_of("qwen3"), mtp=mtp)
    capacity = 1 << 15
    engine._limits = replace(limits, ctx=capacity, cache_bytes=1 << 30)
    run_step(engine, [begin(engine, 0, RAW, capacity)])
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    decode_chained(engine, 8)
    one_buffer = engine.used_bytes() // 8  # Neither model has more than four layers with KV.
    assert mx.get_peak_memory() - before < one_buffer
    engine.close()


def test_a_batch_of_unlike_settings_samples_as_each_row_alone():
    engine, _ = empty_engine("mlx", "qwen3")
    batches = [
        [
            Sampling(temperature=0, presence_penalty=1, logprobs=0),
            Sampling(seed=1, top_k=3, logit_bias={7: 2.0}),
            Sampling(seed=2, top_p=0.5, repetition_penalty=2, logprobs=4),
            Sampling(seed=3, temperature=2),
        ],
        [
            Sampling(seed=4, top_k=2),
            Sampling(seed=5, top_k=30, logprobs=2),
            Sampling(seed=6, min_p=0.5, frequency_penalty=1),
            Sampling(seed=7, temperature=2, logprobs=5),
        ],
    ]
    odd_tokens = {1: [b"\xaa" * 8]}

    def decode(settings, lanes):
        engine.reset()
        rows = [begin(engine, lane, settings[lane]) for lane in lanes]
        replies = [[] for _ in lanes]
        for _ in range(8):
            samples = [sample for [sample] in run_step(engine, rows, odd_tokens)]
            rows = [Row(lane, [s.token], True) for lane, s in zip(lanes, samples, strict=True)]
            for reply, sample in zip(replies, samples, strict=True):
                alternatives = [token for token, _ in sample.alternatives]
                reply.append((sample.token, sample.logprob is None, alternatives))
        return replies

    for settings in batches:
        assert decode(settings, range(4)) == [decode(settings, [lane])[0] for lane in range(4)]
