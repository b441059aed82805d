"""What the JAX engine promises beyond the shared contract: few programs, and a GPU's sampler."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401 - lets NumPy read bfloat16
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.engine_checks import record_programs, text
from tests.support.models import CACHE_DIR, RAW, empty_engine, source_of
from twinkv_common.engine import Row, Sampling, run_step
from twinkv_common.model.families import gemma3
from twinkv_common.model.sizing import size_for
from twinkv_server.runtime.backends import select_backend

MIXED = [
    Sampling(temperature=0, logprobs=2),
    Sampling(seed=1, top_k=5, frequency_penalty=1),
    Sampling(seed=2, top_p=0.7, logit_bias={7: 2.0}),
    Sampling(seed=3, temperature=2),
]


def mixed_replies(engine):
    """Four lanes that each need other stages of sampling, of which the last has a mask."""
    for lane, settings in enumerate(MIXED):
        engine.start(lane, engine.open(None, 0, 64), None, settings, [], [])
    tokens = [1, 2, 3, 4]
    steps = []
    for _ in range(20):
        rows = [Row(lane, [token], True) for lane, token in enumerate(tokens)]
        samples = [sample for [sample] in run_step(engine, rows, {3: [b"\x0f" * 8]})]
        tokens = [sample.token for sample in samples]
        steps.append((tokens, [token for token, _ in samples[0].alternatives]))
    return steps


@pytest.mark.parametrize("backend", ["jax", "hopper-steps"])
def test_rows_with_different_settings_are_sampled_as_on_mlx(backend):
    engine, _ = empty_engine(backend, "qwen3")
    assert mixed_replies(engine) == mixed_replies(empty_engine("mlx", "qwen3")[0])


def test_a_decode_step_of_four_rows_is_four_programs(monkeypatch):
    engine, _ = empty_engine("jax", "qwen3")
    for lane, settings in enumerate(MIXED):
        engine.start(lane, engine.open(None, 0, 64), None, settings, [], [])
    rows = [Row(lane, [1], True) for lane in range(4)]
    run_step(engine, rows)
    calls = record_programs(monkeypatch)
    run_step(engine, rows)
    assert [name for name, _ in calls] == ["embed", "run_layers", "write_logits", "sample"]


def test_a_deep_model_of_two_kinds_of_layer_compiles_two_groups(monkeypatch, tmp_path):
    depth = 26
    source = Path(source_of("gemma3"))
    config = json.loads((source / "config.json").read_text())
    config |= {"num_hidden_layers": depth, "layer_types": None, "sliding_window_pattern": 6}
    spec = gemma3.read(config)
    weights = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        for index in range(depth):
            weights.setdefault(name.replace("layers.0.", f"layers.{index}."), tensor.copy())
    save_file(weights, tmp_path / "model.safetensors")
    backend = select_backend("jax", CACHE_DIR)
    limits = size_for(spec, backend.device, 1, "float32", 256)
    engine = backend.load([tmp_path / "model.safetensors"], spec, limits)
    engine.start(0, engine.open(None, 0, 64), None, RAW, [], [])
    calls = record_programs(monkeypatch)
    run_step(engine, [Row(0, text(9, 0), False)])
    groups = [static["group"] for name, static in calls if name == "run_layers"]
    assert sum(len(group.layers) for group in groups) == depth
    assert sum(len(group.layers) for group in set(groups)) == 4
