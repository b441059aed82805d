"""One contract for both engines: however a state was reached, it equals a cold run."""

import numpy as np
import pytest

from tests.support.engine_checks import computed, same, text
from tests.support.generic_cases import GENERIC_CASES
from tests.support.generic_models import GENERIC_MODELS
from tests.support.models import (
    BACKENDS,
    CONTRACT_MODELS,
    MORE_CONTRACT_MODELS,
    RAW,
    cases,
    cold,
    empty_engine,
    feed,
    load_engine,
    source_of,
)
from twinkv_common.engine import CacheFullError, Row, run_step

pytestmark = pytest.mark.parametrize(
    ("backend", "name"), [*cases(BACKENDS, CONTRACT_MODELS + MORE_CONTRACT_MODELS), *GENERIC_CASES]
)


@pytest.mark.parametrize("length", [1, 64, 70])
def test_branches_of_one_snapshot_change_neither_it_nor_each_other(backend, name, length):
    engine, limits = empty_engine(backend, name)
    prefix, tails = text(length, 0), [text(20, seed) for seed in (1, 2, 3)]
    trunk, saved = computed(engine, limits, prefix)
    feed(engine, 0, tails[0][:10])
    for lane in (1, 2):
        engine.start(lane, engine.open(trunk, length, 128), saved, RAW, prefix, [])
        same(feed(engine, lane, tails[lane]), cold(engine, prefix + tails[lane]))
    same(feed(engine, 0, tails[0][10:]), cold(engine, prefix + tails[0]))


def test_a_fork_outlives_a_source_that_is_trimmed_and_rewritten(backend, name):
    engine, limits = empty_engine(backend, name)
    head, middle = text(30, 0), text(100, 1)
    trunk, early = computed(engine, limits, head)
    feed(engine, 0, middle)
    late = engine.checkpoint(0) if limits.has_checkpoints else None
    fork = engine.open(trunk, 130, 140)
    engine.trim(trunk, 30)
    engine.reserve(trunk, 60)
    engine.start(0, trunk, early, RAW, head, [])
    same(feed(engine, 0, text(20, 2)), cold(engine, head + text(20, 2)))
    engine.release(trunk)
    engine.start(1, fork, late, RAW, head, [])
    same(feed(engine, 1, [5]), cold(engine, [*head, *middle, 5]))


def test_continuing_in_another_lane_copies_no_kv(backend, name):
    engine, limits = empty_engine(backend, name)
    sequence, saved = computed(engine, limits, text(70, 0))
    before = engine.copied_tokens
    engine.trim(sequence, 70)
    engine.reserve(sequence, 200)
    engine.start(2, sequence, saved, RAW, [], [])
    warm = feed(engine, 2, text(9, 1))
    assert engine.copied_tokens == before
    same(warm, cold(engine, text(70, 0) + text(9, 1)))


@pytest.mark.parametrize("length", [0, 64, 150])
def test_the_cost_of_a_fork_is_known_before_it_is_opened(backend, name, length):
    engine, _ = empty_engine(backend, name)
    running = engine.open(None, 0, 200)
    engine.start(0, running, None, RAW, [], [])
    feed(engine, 0, text(200, 0))
    dead, sibling = engine.open(running, 190, 300), engine.open(running, 70, 100)
    cost = engine.cost_of_open(dead, length, 260, beside=[running, sibling])
    engine.open(dead, length, 260)
    engine.release(dead)
    assert engine.used_bytes() == cost


def test_growth_keeps_what_was_cached(backend, name):
    engine, limits = empty_engine(backend, name)
    sequence, _ = computed(engine, limits, text(250, 0), capacity=250)
    engine.reserve(sequence, 300)
    same(feed(engine, 0, text(20, 1)), cold(engine, text(250, 0) + text(20, 1)))


def test_a_mixed_batch_equals_each_row_alone(backend, name):
    engine, _ = empty_engine(backend, name)
    texts = [text(length, length) for length in (5, 90, 270, 30)]
    rows = []
    for lane, (tokens, last) in enumerate(zip(texts, (1, 1, 1, 20), strict=True)):
        engine.start(lane, engine.open(None, 0, len(tokens)), None, RAW, tokens, [])
        feed(engine, lane, tokens[:-last])
        rows.append(Row(lane, tokens[-last:], True))
    for tokens, [sample] in zip(texts, run_step(engine, rows), strict=True):
        same(sample.logits, cold(engine, tokens))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_full_cache_refuses_cleanly_and_its_memory_comes_back(backend, name, dtype):
    engine, limits = load_engine(backend, source_of(name), dtype, cache_bytes=640 << 10)
    sequence, saved = computed(engine, limits, text(40, 0))
    expected = feed(engine, 0, text(9, 1))
    handles = []
    with pytest.raises(CacheFullError):
        for _ in range(1000):
            before = engine.used_bytes()
            handles.append(
                engine.checkpoint(0) if limits.has_checkpoints else engine.open(sequence, 9, 99)
            )
    assert engine.used_bytes() == before <= limits.cache_bytes
    for handle in handles:
        engine.release(handle)
    # The fork's fresh memory has held checkpoints, whose bits can read as NaN.
    fork = engine.open(sequence, 40, 256)
    engine.start(1, fork, saved, RAW, [], [])
    same(feed(engine, 1, text(9, 1)), expected)
    for handle in {sequence, fork, saved} - {None}:
        engine.release(handle)
    assert engine.used_bytes() == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_export_resumes_on_the_other_engine(backend, name, dtype):
    """A generic model has no other, so it resumes on a second engine of its own kind."""
    [other] = [backend] if name in GENERIC_MODELS else set(BACKENDS) - {backend}
    source, limits = load_engine(backend, source_of(name), dtype)
    target, _ = load_engine(other, source_of(name), dtype)
    sequence, saved = computed(source, limits, text(300, 0), capacity=320)
    target.start(2, opened := target.open(None, 0, 320), None, RAW, [], [])
    for given, used in [(range(256), range(70)), (range(50, 300), range(20, 250))]:
        target.restore_kv(2, source.export_kv(sequence, given), used)
    later = range(70, 300)
    np.testing.assert_equal(target.export_kv(opened, later), source.export_kv(sequence, later))
    if limits.has_checkpoints:
        target.restore_checkpoint(2, arrays := source.export_checkpoint(saved))
        np.testing.assert_equal(target.export_checkpoint(target.checkpoint(2)), arrays)
    if dtype == "float32":
        same(feed(target, 2, text(9, 1)), feed(source, 0, text(9, 1)))
