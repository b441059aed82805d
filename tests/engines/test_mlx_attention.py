"""MLX's attention over shared and packed KV, against NumPy, and the kernels that it asks for."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from tests.support.configs import CONFIG_27B
from tests.support.engine_checks import text
from tests.support.models import HYBRID, cold, load_engine
from tests.support.random_models import random_model
from twinkv_common.model.apple_chips import AppleChip
from twinkv_common.model.families import read_config
from twinkv_common.model.tensors import StateKey
from twinkv_mlx import dispatch
from twinkv_mlx.cache.block import Block, Run
from twinkv_mlx.layers import tiled_attention
from twinkv_mlx.layers.attention_route import Route, route_of
from twinkv_mlx.layers.kv_format import KvFormat
from twinkv_server.model_files import ModelFiles

SLOW = pytest.mark.slow
HALVES = ["bfloat16", "float16"]
CONTEXT = 2500
FORK = 2400  # where the second block starts


def by_the_declaration(arrays, group):
    """`scale * byte + bias`, in float64."""
    kv = arrays[StateKey(0, "kv")]
    if not group:
        return np.array(kv.astype(mx.float32), np.float64)
    data = np.array(kv).view(np.uint8)
    scales = np.array(arrays[StateKey(0, "kv_scales")].astype(mx.float32), np.float64)
    scales = scales.repeat(group, axis=-1)
    return scales[0::2] * data + scales[1::2]


def reference(queries, kv, scale, sinks):
    heads, count, _ = queries.shape
    keys, values = kv.repeat(heads // kv.shape[1], axis=1)
    scores = scale * queries @ keys.swapaxes(1, 2)
    scores[:, ~np.tri(count, CONTEXT, CONTEXT - count, dtype=bool)] = -np.inf
    weights = np.exp(scores)
    total = weights.sum(-1, keepdims=True)
    if sinks is not None:
        total += np.exp(sinks.tolist())[:, None, None]
    return weights / total @ values


@pytest.mark.parametrize(("count", "has_sinks"), [(1, False), (4, True), (150, False)])
@pytest.mark.parametrize("group", [None, 32])
@pytest.mark.parametrize("dtype", ["float32", *(pytest.param(name, marks=SLOW) for name in HALVES)])
def test_tiles_give_plain_attention(count, has_sinks, group, dtype, monkeypatch):
    """Few queries get a batched tile. Many get small tiles, of which some are wholly masked."""
    monkeypatch.setattr(tiled_attention, "TILE_VALUES", 1 << 18)
    spec = replace(ModelFiles.find(str(HYBRID)).spec.layers[-1].mixer, head_dim=64, kv_group=group)
    dtype = getattr(mx, dtype)
    mx.random.seed(0)
    queries = mx.random.normal((1, spec.heads, count, spec.head_dim), dtype)
    kv_format = KvFormat(spec, layer=0)
    arrays = kv_format.stored(mx.random.normal((2, spec.kv_heads, CONTEXT, spec.head_dim), dtype))
    second = Block(FORK, arrays={key: array[:, :, FORK:] for key, array in arrays.items()})
    runs = [Run(Block(0, arrays=arrays), range(FORK)), Run(second, range(FORK, CONTEXT))]
    sinks = mx.linspace(6, 9, spec.heads).astype(dtype) if has_sinks else None
    output = tiled_attention.attend_in_tiles(
        spec, kv_format, queries, runs, CONTEXT - count, sinks=sinks
    )
    exact = np.array(queries[0].astype(mx.float32), np.float64)
    expected = reference(exact, by_the_declaration(arrays, group), spec.scale, sinks)
    error = np.array(output[0].astype(mx.float32)) - expected
    # Scores, probabilities, unpacked values and the output are each rounded to the model's type.
    bound = max(4 * mx.finfo(dtype).eps, 1e-5)
    assert np.linalg.norm(error) < bound * np.linalg.norm(expected)


M4 = AppleChip.named("Apple M4 Pro")
M5 = AppleChip.named("Apple M5 Max")


@pytest.mark.parametrize(
    ("queries", "context", "blocks", "chip", "route"),
    [
        (1, 100_000, 1, M4, Route.FUSED),
        (5, 100_000, 1, M4, Route.FUSED),
        (6, 100_000, 1, M4, Route.UNFUSED),  # six heads share a KV head, and 36 is over 32
        (1, 100_000, 2, M4, Route.TILED),
        (512, 2048, 1, M4, Route.UNFUSED),
        (512, 100_000, 1, M4, Route.FORCED),
        (2048, 100_000, 1, M4, Route.TILED),
        (2048, 100_000, 1, M5, Route.FORCED),
        (256, 100_000, 1, None, Route.TILED),
    ],
)
def test_the_routes_of_the_27b(queries, context, blocks, chip, route):
    spec = read_config(CONFIG_27B).layers[-1].mixer
    assert route_of(spec, queries, context, blocks, itemsize=2, chip=chip) is route


@pytest.mark.parametrize(
    ("head_dim", "queries", "context", "route"),
    [
        (64, 1, 100_000, Route.FUSED),
        (64, 2048, 100_000, Route.FUSED),
        (192, 1, 1_500_000, Route.FORCED),
        (512, 1, 1000, Route.UNFUSED),
        (512, 1, 100_000, Route.TILED),
        (512, 2048, 2048, Route.TILED),
    ],
)
def test_the_routes_of_other_head_sizes(head_dim, queries, context, route):
    spec = replace(read_config(CONFIG_27B).layers[-1].mixer, head_dim=head_dim)
    assert route_of(spec, queries, context, blocks=1, itemsize=2, chip=M4) is route


@SLOW
def test_a_long_prefill_forces_the_fused_kernel_on_metal(tmp_path, monkeypatch):
    options = {"head_dim": 256, "num_hidden_layers": 1, "rope_theta": 1e4}
    folder = random_model(tmp_path / "model", "qwen3", options | {"tie_word_embeddings": True})
    engine, _ = load_engine("mlx", folder, dtype="bfloat16")
    forced = []

    def attention(queries, keys, values, *, force_fused, **options):
        forced.append(force_fused)
        return queries

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attention)
    monkeypatch.setattr(dispatch, "metal_chip", lambda: M4)
    monkeypatch.setattr(tiled_attention, "TILE_VALUES", 1)
    cold(engine, text(270, 0))
    assert forced == [False, True]
