"""The memory that MLX's steps are given, against what they take."""

from dataclasses import replace

import mlx.core as mx
import pytest

from tests.support.engine_checks import text
from tests.support.mlx_memory import extra_bytes_at_peak, no_queue, with_prefix
from tests.support.models import RAW, source_of
from tests.support.reshaped import reshaped
from twinkv_common.engine import Row, run_step
from twinkv_common.model.packed_kv import with_packed_kv
from twinkv_common.model.sizing import size_for
from twinkv_mlx.device import find_device
from twinkv_mlx.engine import MlxEngine
from twinkv_mlx.layers import tiled_attention
from twinkv_mlx.workspace import workspace_bytes
from twinkv_server.model_files import ModelFiles

GIB = 1 << 30
SLOW = pytest.mark.slow


def loaded(source, ctx, packed=False, mtp=False):
    files = ModelFiles.find(str(source))
    spec = replace(files.spec, max_positions=ctx, mtp=mtp)
    if packed:
        spec = with_packed_kv(spec)
    limits = size_for(spec, find_device(GIB), 4, "float32", ctx, speculate="ngram")
    return MlxEngine(files.weights(), spec, limits), spec, limits


def peak_of_the_largest_step(engine, limits):
    """A chunk that fills the context, beside forks of it that check drafts."""
    length = limits.ctx - limits.chunk
    source = with_prefix(engine, length, limits.ctx)
    rows = [Row(0, text(limits.chunk, 0), True)]
    for lane in range(1, limits.lanes):
        engine.start(lane, engine.open(source, length - 1, length + 64), None, RAW, [], [])
        run_step(engine, [Row(lane, [1], True)])
        rows.append(Row(lane, text(1 + limits.draft, lane), True, drafted=limits.draft))
    return extra_bytes_at_peak(lambda: run_step(engine, rows))


@pytest.mark.parametrize(
    ("name", "ctx", "options"),
    [
        ("qwen3", 2048, {}),
        pytest.param("qwen3", 16384, {}, marks=SLOW),
        pytest.param("gemma3", 2048, {}, marks=SLOW),
        pytest.param("qwen3_5_moe", 2048, {}, marks=SLOW),
        pytest.param("deepseek_v4", 16384, {}, marks=SLOW),
        pytest.param("gpt_oss", 2048, {}, marks=SLOW),
        pytest.param("gemma4_moe", 2048, {}, marks=SLOW),
        pytest.param("gemma4_shared_kv", 2048, {}, marks=SLOW),
        pytest.param("qwen3_next", 2048, {}, marks=SLOW),
        pytest.param("ministral3", 2048, {}, marks=SLOW),
        pytest.param("tiny-hybrid", 8192, {"packed": True, "mtp": True}, marks=SLOW),
    ],
)
def test_the_workspace_covers_real_steps(name, ctx, options, monkeypatch):
    monkeypatch.setattr(tiled_attention, "TILE_VALUES", 1 << 18)
    engine, spec, limits = loaded(source_of(name), ctx, **options)
    reserved = workspace_bytes(spec, limits, metal=mx.metal.is_available())
    peak = peak_of_the_largest_step(engine, limits)
    # What the queue holds depends on the threads' timing, and the workspace takes it as full.
    assert reserved / 4 < peak <= reserved


@SLOW
def test_compressed_attention_takes_no_more_memory_at_a_longer_context(tmp_path, monkeypatch):
    monkeypatch.setattr(tiled_attention, "TILE_VALUES", 1 << 18)
    source = reshaped(tmp_path, "deepseek_v4", index_n_heads=16)
    peaks = []
    for ctx in (1 << 13, 1 << 15):
        engine, _, limits = loaded(source, ctx)
        with no_queue():
            peaks.append(peak_of_the_largest_step(engine, limits))
    assert peaks[1] < 1.5 * peaks[0]
