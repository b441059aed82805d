"""A step launched before the last one is read gives the same tokens, and can be dropped."""

import gc
from dataclasses import replace
from itertools import pairwise

import pytest

from tests.support.engine_checks import same, text
from tests.support.generic_cases import GENERIC_CASES
from tests.support.models import (
    BACKENDS,
    CONTRACT_MODELS,
    HYBRID,
    RAW,
    cases,
    cold,
    empty_engine,
    feed,
    load_engine,
    source_of,
)
from twinkv_common.engine import Row, Sampling, run_step

ENGINES = [*BACKENDS, "hopper-steps"]
each_engine = pytest.mark.parametrize("backend", ENGINES)
each_model = pytest.mark.parametrize(
    ("backend", "name"), [*cases(ENGINES, CONTRACT_MODELS), *GENERIC_CASES]
)

PENALISED = Sampling(seed=3, frequency_penalty=0.7, top_k=20, keep_logits=True)


def begin(engine, lane, prompt, settings, capacity=256):
    """A lane that has consumed all but the prompt's last token."""
    sequence = engine.open(None, 0, capacity)
    engine.start(lane, sequence, None, settings, prompt, [])
    run_step(engine, [Row(lane, prompt[:-1], False)])
    return sequence


def one_at_a_time(engine, prompt, settings, count):
    sequence, tokens = begin(engine, 3, prompt, settings), prompt[-1:]
    for _ in range(count):
        [[sample]] = run_step(engine, [Row(3, tokens[-1:], True)])
        tokens.append(sample.token)
    engine.release(sequence)
    return tokens[1:]


def launch_chained(engine, lanes):
    engine.launch([Row(lane, (), True, chained=True) for lane in lanes])


@each_model
def test_chained_rows_equal_each_row_alone_as_the_batch_shrinks(backend, name):
    engine, _ = empty_engine(backend, name)
    prompts = {2: text(60, 0), 0: text(9, 1), 1: text(30, 2)}
    settings = {2: PENALISED, 0: RAW, 1: replace(PENALISED, seed=4, top_p=0.8)}
    counts = {2: 3, 0: 9, 1: 6}
    for lane, prompt in prompts.items():
        begin(engine, lane, prompt, settings[lane])
    replies = {lane: [] for lane in prompts}
    engine.launch([Row(lane, prompt[-1:], True) for lane, prompt in prompts.items()])
    for step in range(1, 10):
        engine.sample({}, set())
        if lanes := [lane for lane in prompts if counts[lane] > step]:
            launch_chained(engine, lanes)
        for lane, [sample] in engine.result().items():
            replies[lane].append(sample.token)
    for lane, prompt in prompts.items():
        assert replies[lane] == one_at_a_time(engine, prompt, settings[lane], counts[lane])


@each_model
@pytest.mark.parametrize("dropped", [{0}, {0, 1}], ids=["one", "all"])
def test_a_dropped_row_leaves_no_trace(backend, name, dropped):
    engine, limits = empty_engine(backend, name)
    prompt = text(63, 0)
    expected = one_at_a_time(engine, prompt, PENALISED, 3)
    sequence, _ = (begin(engine, lane, prompt, PENALISED) for lane in (0, 1))
    engine.launch([Row(lane, prompt[-1:], True) for lane in (0, 1)])
    engine.sample({}, set())
    launch_chained(engine, [0, 1])
    assert engine.result()[0][0].token == expected[0]
    engine.sample({}, dropped)
    saved = engine.checkpoint(0) if limits.has_checkpoints else None
    second = {lane: sample.token for lane, [sample] in engine.result().items()}
    assert second == dict.fromkeys({0, 1} - dropped, expected[1])
    engine.start(2, engine.open(sequence, 63, 99), saved, RAW, [], [])
    same(feed(engine, 2, [7, 8]), cold(engine, [*prompt, 7, 8]))
    for consumed, following in pairwise(expected):
        assert run_step(engine, [Row(0, [consumed], True)])[0][0].token == following


@each_model
def test_a_sequence_can_grow_and_a_mask_can_come_while_a_step_is_unread(backend, name):
    engine, _ = empty_engine(backend, name)
    prompt = text(256, 0)
    sequence = begin(engine, 0, prompt, RAW, capacity=256)
    engine.launch([Row(0, prompt[-1:], True)])
    engine.sample({}, set())
    engine.reserve(sequence, 400)
    launch_chained(engine, [0])
    [first] = engine.result()[0]
    engine.sample({0: [(1 << 11).to_bytes(8, "little")]}, set())
    launch_chained(engine, [0])
    assert engine.result()[0][0].token == 11
    engine.sample({}, set())
    same(engine.result()[0][0].logits, cold(engine, [*prompt, first.token, 11]))


@each_engine
@pytest.mark.parametrize("dropped", [set(), {0}], ids=["kept", "dropped"])
def test_the_mtp_head_follows_chained_steps(backend, dropped):
    engine, _ = load_engine(backend, HYBRID, mtp=True)
    prompt = text(20, 0)
    begin(engine, 0, prompt, RAW)
    engine.launch([Row(0, prompt[-1:], True)])
    engine.sample({}, set())
    launch_chained(engine, [0])
    [first] = engine.result()[0]
    engine.sample({}, dropped)
    engine.result()
    consumed = prompt if dropped else [*prompt, first.token]
    begin(engine, 1, [*consumed, 0], RAW)
    saved = [engine.export_checkpoint(engine.checkpoint(lane)) for lane in (0, 1)]
    for tensor in saved[0]:
        same(saved[0][tensor], saved[1][tensor])
    drafts = engine.draft({0: 5, 1: 5})
    assert drafts[0] == drafts[1]


def device_bytes(backend):
    if backend == "mlx":
        import mlx.core as mx

        mx.synchronize()
        return mx.get_active_memory()
    import jax

    return sum(array.nbytes for array in jax.live_arrays())


@each_engine
def test_close_frees_the_model_while_the_engine_is_still_referred_to(backend):
    gc.collect()
    before = device_bytes(backend)
    engine, _ = load_engine(backend, source_of("tiny-hybrid"))
    begin(engine, 0, text(20, 0), RAW)
    loaded = device_bytes(backend)
    engine.close()
    assert device_bytes(backend) - before < (loaded - before) / 100
