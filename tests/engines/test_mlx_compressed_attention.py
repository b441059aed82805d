"""DeepSeek V4 on MLX: a state equals a cold run, at whichever phase of a group it was reached."""

from functools import cache

import mlx.core as mx
import numpy as np
import pytest

from tests.support.engine_checks import same, text, worst_error
from tests.support.mlx_memory import extra_bytes_at_peak, no_queue, with_prefix
from tests.support.models import BACKENDS, RAW, cold, empty_engine, feed, load_engine, source_of
from tests.support.reshaped import reshaped
from twinkv_common.engine import Row, run_step
from twinkv_mlx.cache import store
from twinkv_mlx.layers import tiled_attention
from twinkv_server.model_files import ModelFiles

SLOW = pytest.mark.slow
NAME = "deepseek_v4"
LONGEST_GROUP = 32
TEXT = text(200, 0)


def empty(backend="mlx"):
    return empty_engine(backend, NAME)[0]


def started(engine, lane, length=0):
    sequence = engine.open(None, 0, len(TEXT))
    engine.start(lane, sequence, None, RAW, [], [])
    if length:
        feed(engine, lane, TEXT[:length])
    return sequence


@cache
def after(length):
    """The logits of a cold run over so much of the text."""
    return cold(empty(), TEXT[:length])


@pytest.fixture(scope="module")
def engine_of_its_own():
    """`after` resets the shared one."""
    return load_engine("mlx", source_of(NAME))[0]


@pytest.fixture
def engine(engine_of_its_own):
    engine_of_its_own.reset()
    return engine_of_its_own


@SLOW
def test_small_tiles_match_transformers(engine, monkeypatch):
    """A tile then has a few queries, and the indexer's keys come in several pieces."""
    monkeypatch.setattr(tiled_attention, "TILE_VALUES", 1 << 13)
    assert worst_error(engine, NAME) < 1e-3


def test_rows_at_different_phases_decode_together(engine):
    """Among them are rows with no closed group, and rows that are too short for the indexer."""
    lengths = [1, 30, 61, 124]
    for lane, length in enumerate(lengths):
        started(engine, lane, length)
    for step in range(8):
        ends = [length + step + 1 for length in lengths]
        rows = [Row(lane, [TEXT[end - 1]], True) for lane, end in enumerate(ends)]
        for end, [sample] in zip(ends, run_step(engine, rows), strict=True):
            same(sample.logits, after(end))


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=SLOW) for n in range(1, 8))])
def test_drafts_that_close_groups_are_rejected_at_any_depth(engine, first):
    lengths = [2, 29, 62, 91]
    kept = {lane: 1 + (first + 3 * lane) % 8 for lane in range(len(lengths))}
    rows = []
    for lane, length in enumerate(lengths):
        started(engine, lane, length)
        tokens = TEXT[length : length + kept[lane]] + text(8 - kept[lane], lane + 1)
        rows.append(Row(lane, tokens, True, drafted=7))
    for length, samples in zip(lengths, run_step(engine, rows), strict=True):
        same(samples[0].logits, after(length + 1))
    engine.commit(kept)
    for lane, length in enumerate(lengths):
        same(feed(engine, lane, TEXT[length + kept[lane] : 134]), after(134))


@SLOW
@pytest.mark.parametrize("shares", [False, True])
def test_a_fork_at_every_phase_of_a_trunk_that_has_gone_on(engine, shares, monkeypatch):
    if shares:
        monkeypatch.setattr(store, "LEAST_SHARED_TOKENS", 1)
    trunk = started(engine, 0, 60)
    checkpoints = {}
    for length in range(61, 62 + LONGEST_GROUP):
        same(feed(engine, 0, TEXT[length - 1 : length]), after(length))
        checkpoints[length] = engine.checkpoint(0)
    tail = text(70, 1)
    for end, checkpoint in checkpoints.items():
        fork = engine.open(trunk, end, end + len(tail))
        engine.start(1, fork, checkpoint, RAW, [], [])
        same(feed(engine, 1, tail), cold(engine, TEXT[:end] + tail))
        engine.release(fork)
    same(feed(engine, 0, TEXT[length:]), after(len(TEXT)))


@SLOW
def test_a_row_that_lies_in_several_blocks(engine, monkeypatch):
    """Each fork's source is still growing, so every fork writes to a block of its own."""
    monkeypatch.setattr(store, "LEAST_SHARED_TOKENS", 1)
    sequence = started(engine, 0)
    copied_before = engine.copied_tokens
    tokens = []
    for lane, count in enumerate([69, 1, 11]):
        tokens += text(count, lane)
        feed(engine, lane, tokens[-count:])
        checkpoint = engine.checkpoint(lane)
        feed(engine, lane, text(20, 9))
        sequence = engine.open(sequence, len(tokens), len(TEXT))
        engine.start(lane + 1, sequence, checkpoint, RAW, [], [])
    feed(engine, 3, TEXT[:60])
    assert engine.copied_tokens == copied_before
    [[warm], _] = run_step(engine, [Row(3, [5], True), Row(0, [5], True)])
    same(warm.logits, cold(engine, [*tokens, *TEXT[:60], 5]))


def assert_same_arrays(first, second):
    assert first.keys() == second.keys()
    for name, array in first.items():
        np.testing.assert_allclose(array, second[name], atol=1e-4, err_msg=name)


def move(source, sequence, target, length):
    """From the source's lane 0 to the target's."""
    started(target, 0)
    target.restore_kv(0, source.export_kv(sequence, range(length)), range(length))
    target.restore_checkpoint(0, source.export_checkpoint(source.checkpoint(0)))


@SLOW
@pytest.mark.parametrize("length", [1, 3, 4, 31, 64, 66, 97])
def test_the_engines_export_one_state_and_each_resumes_from_the_other(length):
    expected = after(134)
    exports = []
    for names in (BACKENDS, BACKENDS[::-1]):
        source, target = map(empty, names)
        sequence = started(source, 0, length)
        kv = source.export_kv(sequence, range(length))
        exports.append(kv | source.export_checkpoint(source.checkpoint(0)))
        move(source, sequence, target, length)
        feed(target, 0, TEXT[length : length + 1])
        same(feed(target, 0, TEXT[length + 1 : 134]), expected)
    assert_same_arrays(*exports)


@SLOW
def test_padded_slices_and_tied_scores_match_jax(tmp_path):
    """With one head, the indexer scores half of the rows as a zero of either sign."""
    rates = {"compressed_sparse_attention": 6, "heavily_compressed_attention": 48}
    folder = reshaped(tmp_path, NAME, compress_rates=rates, index_n_heads=1)
    mlx, jax = (load_engine(backend, folder)[0] for backend in ("mlx", "jax"))
    started(mlx, 0, 149)
    same(feed(mlx, 0, TEXT[149:150]), cold(jax, TEXT[:150]))


@SLOW
@pytest.mark.parametrize("ratio", [0, 4])
def test_the_head_drafts_alike_in_any_batch_and_leaves_the_state_alone(tmp_path, ratio):
    engine, _ = load_engine(
        "mlx", reshaped(tmp_path, NAME, compress_ratios=[0, 4, 128, ratio]), mtp=True
    )
    started(engine, 0, 62)
    started(engine, 1, 39)
    drafts = engine.draft({0: 7, 1: 9})
    assert drafts == engine.draft({0: 7}) | engine.draft({1: 9})
    run_step(engine, [Row(0, [7, *drafts[0]], True, drafted=len(drafts[0]))])
    engine.commit({0: 2})
    started(engine, 2)
    same(feed(engine, 0, [9]), feed(engine, 2, [*TEXT[:62], 7, drafts[0][0], 9]))
    warm, fresh = (engine.export_checkpoint(engine.checkpoint(lane)) for lane in (0, 2))
    assert_same_arrays(warm, fresh)


@SLOW
def test_a_state_moves_to_ranks_that_match_transformers(engine):
    ranks, _ = load_engine("mlx", source_of(NAME), tp_size=2)
    assert worst_error(ranks, NAME) < 1e-3
    ranks.reset()
    move(engine, started(engine, 0, 75), ranks, 75)
    same(feed(ranks, 0, TEXT[75:]), after(len(TEXT)))


@SLOW
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_state_keeps_its_declared_types_and_nears_float32(engine, dtype):
    """The text is too short for the indexer to drop rows, which rounding could change."""
    narrow, _ = load_engine("mlx", source_of(NAME), dtype)
    states = []
    for each in (engine, narrow):
        started(each, 0, 33)
        feed(each, 0, TEXT[33:34])
        states.append(each.export_checkpoint(each.checkpoint(0)))
    wide, narrowed = states
    for name, export in ModelFiles.find(source_of(NAME)).spec.exports.items():
        if not export.state.per_token:
            assert narrowed[name].itemsize == (4 if export.state.float32 else 2), name
    for name in ("compressed4_open_group", "index4_last_group"):
        np.testing.assert_allclose(narrowed[name], wide[name], atol=0.2)


@SLOW
def test_a_decode_step_copies_no_context(tmp_path):
    length = 1 << 16
    folder = reshaped(
        tmp_path, NAME, max_position_embeddings=2 * length, head_dim=256, index_head_dim=256
    )
    engine, _ = load_engine("mlx", folder, ctx=2 * length)
    with_prefix(engine, length, length + 64)
    feed(engine, 0, [5])
    with no_queue():
        peak = extra_bytes_at_peak(lambda: [feed(engine, 0, [5]) for _ in range(5)])
    smallest_array = length // LONGEST_GROUP * 256 * mx.float32.size
    assert peak < smallest_array
