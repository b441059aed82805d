"""How a GPU's steps are put together, checked on the CPU against the CPU's own steps."""

import re
import weakref
from functools import cache

import jax
import numpy as np
import pytest

from tests.support.engine_checks import record_programs, same, text
from tests.support.models import (
    CONTRACT_MODELS,
    GPU_STEPS,
    HYBRID,
    RAW,
    cases,
    cold,
    empty_engine,
    feed,
    load_engine,
    source_of,
)
from twinkv_common.engine import FROM_HEAD, Row, Sampling, run_step
from twinkv_jax.mesh import Mesh
from twinkv_jax.weights.joined import load_tensors
from twinkv_server.model_files import ModelFiles


@cache
def _with_head(backend):
    return load_engine(backend, HYBRID, mtp=True)[0]


def with_head(backend):
    engine = _with_head(backend)
    engine.reset()
    return engine


def begin(engine, lane, prompt, capacity=256, settings=RAW):
    sequence = engine.open(None, 0, capacity)
    engine.start(lane, sequence, None, settings, [], [])
    if prompt:
        run_step(engine, [Row(lane, prompt, False)])
    return sequence


@pytest.mark.parametrize(("top_k", "sampled_by"), [(5, "record"), (100, "sample")])
def test_a_decode_step_is_one_program_up_to_its_samples(top_k, sampled_by, monkeypatch):
    engine, _ = empty_engine("hopper-steps", "qwen3_5")
    for lane in range(3):
        begin(engine, lane, [], settings=Sampling(top_k=top_k))
    calls = record_programs(monkeypatch)
    run_step(engine, [Row(lane, [1], True) for lane in range(3)])
    assert [name for name, _ in calls] == ["decode", sampled_by, "commit_layers"]


@pytest.mark.parametrize(("backend", "name"), cases(["hopper-steps"], CONTRACT_MODELS))
@pytest.mark.parametrize("draft", [[], [9, 9]], ids=["plain", "drafted"])
def test_decodes_ride_with_a_chunk_and_each_equals_a_cold_run(backend, name, draft, monkeypatch):
    engine, _ = empty_engine(backend, name)
    reference, _ = empty_engine("jax", name)
    prompts = [text(63, 0), text(30, 1), text(70, 2)]
    for lane, prompt in enumerate(prompts):
        begin(engine, lane, prompt)
    rows = [
        Row(0, [5, *draft], True, drafted=len(draft)),
        Row(1, text(50, 3), True),
        Row(2, [6], True),
    ]
    with monkeypatch.context() as patch:
        calls = record_programs(patch)
        results = run_step(engine, rows)
    passes = [static for name, static in calls if name == "run_layers"]
    assert passes and all(len(static["tentative"]) == 2 for static in passes)
    assert "decode" not in dict(calls)
    if draft:
        engine.commit({0: 1})
    for row, samples in zip(rows, results, strict=True):
        consumed = prompts[row.lane] + row.tokens[: len(row.tokens) - row.drafted]
        same(samples[0].logits, cold(reference, consumed))
        same(feed(engine, row.lane, [7]), cold(reference, [*consumed, 7]))


def test_siblings_are_joined_before_the_next_tensor_takes_memory():
    """Holes between the weights would be lost to the cache, which sizing does not expect."""
    spec = ModelFiles.find(source_of("qwen3_5")).spec
    loaded = []
    alive_beside_the_kept = []

    def load(name):
        alive_beside_the_kept.append(sum(each() is not None for each in loaded))
        tensor = jax.numpy.zeros(spec.weights[name].shape)
        if re.search(r"in_proj_|[qkv]_proj", name):
            loaded.append(weakref.ref(tensor))
        return tensor

    tensors = load_tensors(spec, Mesh(1), load, join=True)
    assert tensors["layers.3.self_attn.q_proj+k_proj+v_proj"].rows == (128, 32, 32)
    assert max(alive_beside_the_kept) == 2  # the queries' and the keys', as the values' load


def speculate(engine, steps):
    """Two lanes' samples and drafts. The second lane's drafts are spoilt after one token."""
    pending = {0: 5, 1: 6}
    for lane in pending:
        begin(engine, lane, text(20 + lane, lane))
    history = []
    for _ in range(steps):
        drafts = engine.draft(pending)
        drafts[1][1] += 1
        rows = [Row(lane, [pending[lane], *drafts[lane]], True, drafted=3) for lane in pending]
        results = run_step(engine, rows)
        engine.commit({lane: len(samples) for lane, samples in enumerate(results)})
        pending = {lane: samples[-1].token for lane, samples in enumerate(results)}
        history.append((drafts, [[sample.token for sample in samples] for samples in results]))
    return history


@pytest.mark.parametrize(
    "backend", ["hopper-steps", pytest.param("ampere-steps", marks=pytest.mark.slow)]
)
def test_the_next_drafts_come_with_a_draft_check(backend, monkeypatch):
    expected = speculate(with_head("jax"), steps=8)
    assert len({len(tokens) for _, lanes in expected for tokens in lanes}) > 1
    engine = with_head(backend)
    calls = record_programs(monkeypatch)
    assert speculate(engine, steps=8) == expected
    assert [name for name, _ in calls].count("draft") == 1


@pytest.mark.parametrize("backend", ["jax", "hopper-steps"])
def test_a_row_from_the_head_is_checked_as_its_known_draft_is(backend):
    engine = with_head(backend)
    for lane in range(2):
        begin(engine, lane, text(20, 0))
    token = 5
    counts = set()
    for depth in [3, 1, 2, 3] * 3:
        known = Row(0, [token, *engine.draft({0: token})[0][:depth]], True, drafted=depth)
        results = run_step(engine, [known, Row(1, [token, *[FROM_HEAD] * depth], True, depth)])
        expected, tokens = ([sample.token for sample in samples] for samples in results)
        assert tokens == expected
        engine.commit(dict.fromkeys(range(2), len(tokens)))
        token = tokens[-1]
        counts.add(len(tokens))
    assert len(counts) > 1


def test_the_head_does_not_draft_behind_a_copied_draft(monkeypatch):
    engine = with_head("hopper-steps")
    speculate(engine, steps=1)
    calls = record_programs(monkeypatch)
    run_step(engine, [Row(lane, [1, 2, 3], True, drafted=2) for lane in range(2)])
    assert [name for name, _ in calls] == ["decode", "record"]


def test_the_head_refuses_to_draft_without_room():
    engine = with_head("hopper-steps")
    begin(engine, 0, text(62, 0), capacity=64)
    with pytest.raises(ValueError, match="reserved capacity"):
        engine.launch([Row(0, [5, FROM_HEAD], True, drafted=1)])


@pytest.mark.slow
def test_a_draft_is_not_written_past_the_pages_of_its_sequence():
    engine = with_head("hopper-steps")
    neighbours = [begin(engine, 1, text(20, 1), capacity=64)]
    begin(engine, 0, text(60, 0), capacity=64)
    neighbours.append(begin(engine, 2, text(20, 2), capacity=64))
    before = [engine.export_kv(each, range(20)) for each in neighbours]
    draft = engine.draft({0: 5})[0]
    masks = [(1 << token).to_bytes(128, "little") for token in [*draft, 5]]
    [samples] = run_step(engine, [Row(0, [5, *draft], True, drafted=3)], {0: masks})
    assert len(samples) == 4
    engine.commit({0: 4})
    np.testing.assert_equal([engine.export_kv(each, range(20)) for each in neighbours], before)


def test_plain_attention_sees_a_context_that_outgrows_its_table():
    engine, _ = empty_engine("ampere-steps", "qwen3")
    reference, _ = empty_engine("jax", "qwen3")
    tokens = text(300, 0)
    begin(engine, 0, tokens[:120], capacity=300)
    begin(engine, 1, tokens[:3])
    for end in range(121, 131):
        rows = [Row(0, tokens[end - 1 : end], True), Row(1, [1], True)]
        [sample], _ = run_step(engine, rows)
        same(sample.logits, cold(reference, tokens[:end]))
    same(feed(engine, 0, tokens[130:]), cold(reference, tokens))


@pytest.mark.slow
@pytest.mark.parametrize("backend", GPU_STEPS)
def test_nothing_compiles_after_the_warm_up(backend, caplog):
    engine, _ = load_engine(backend, HYBRID, mtp=True)
    engine.warm_up()
    with jax.log_compiles():
        speculate(engine, steps=3)
        begin(engine, 2, text(200, 2), capacity=400, settings=Sampling(logprobs=2))
        begin(engine, 3, [])
        mask = {0: [b"\x0f" * 128]}
        run_step(engine, [Row(0, [1], True), Row(1, [1], True), Row(3, text(130, 3), True)], mask)
        run_step(engine, [Row(0, [1], True)], mask)
        run_step(engine, [Row(2, [1, 2], True, drafted=1), Row(3, text(9, 3), False)])
    assert "Compiling" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("tp_size", [1, 2])
def test_the_warm_up_finds_the_steps_that_were_compiled_side_by_side(tp_size, caplog):
    engine, _ = load_engine("hopper-steps", source_of("qwen3_5"), tp_size=tp_size)
    jax.clear_caches()
    with jax.log_compiles():  # in this thread alone
        engine.warm_up()
    # What is left are the few programs that make and copy states.
    assert 0 < caplog.text.count("Finished XLA compilation") <= 8


@pytest.mark.slow
def test_two_ranks_take_the_same_steps():
    engine, _ = load_engine("hopper-steps", source_of("qwen3_5"), tp_size=2)
    reference, _ = empty_engine("jax", "qwen3_5")
    prompt = text(40, 0)
    begin(engine, 0, prompt)
    begin(engine, 1, [])
    [riding], [chunk] = run_step(engine, [Row(0, [5], True), Row(1, prompt, True)])
    same(riding.logits, cold(reference, [*prompt, 5]))
    same(chunk.logits, cold(reference, prompt))
    [[alone]] = run_step(engine, [Row(0, [6], True)])
    same(alone.logits, cold(reference, [*prompt, 5, 6]))
    assert alone.token == np.argmax(alone.logits)
