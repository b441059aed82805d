"""Packed weights on both engines, against stock mlx-lm."""

import json

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.engine_checks import converted, last_logits
from tests.support.models import BACKENDS, HYBRID, load_engine, source_of
from twinkv_common.errors import StartupError
from twinkv_server.model_files import ModelFiles


def mixed(path, _):
    return {"bits": 8, "group_size": 32} if "down" in path else "o_proj" not in path


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("bits", "group", "predicate"), [(8, 64, None), (4, 32, mixed)])
def test_a_checkpoint_that_mlx_lm_quantised(backend, bits, group, predicate, tmp_path):
    theirs = converted(HYBRID, tmp_path, bits, group, predicate)
    ours = last_logits(load_engine(backend, tmp_path)[0])
    np.testing.assert_allclose(ours, theirs[[0, 2, 3]], atol=1e-3)
    stored = sum(v.nbytes for v in mx.load(str(tmp_path / "model.safetensors")).values())
    files = ModelFiles.find(str(tmp_path))
    assert files.as_stored(files.weights()).weight_bytes(4) == stored


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("bits", [pytest.param(8, marks=pytest.mark.slow), 4])
def test_quantising_at_load_gives_the_model_that_mlx_lm_would(backend, bits, tmp_path):
    theirs = converted(HYBRID, tmp_path, bits)
    ours = last_logits(load_engine(backend, HYBRID, bits=bits, mtp=True)[0])
    np.testing.assert_allclose(ours, theirs[[0, 2, 3]], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_real_weights_that_mlx_lm_quantised(backend, tmp_path):
    files = ModelFiles.find(source_of("smollm2"))
    theirs = converted(files.weights()[0].parent, tmp_path, 4)
    ours = last_logits(load_engine(backend, tmp_path, cache_bytes=32 << 20)[0])
    np.testing.assert_allclose(ours, theirs[[0, 2, 3]], atol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_that_their_config_misdescribes_are_refused(backend, tmp_path):
    converted(HYBRID, tmp_path, 6)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["intermediate_size"] += 64
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=r"gate_proj.weight has shape .* implies \(192, 12\)"):
        load_engine(backend, tmp_path)


@pytest.mark.parametrize("backend", BACKENDS)
def test_rows_of_a_length_that_no_format_gives_are_refused(backend, tmp_path):
    converted(HYBRID, tmp_path, 6)
    weights = load_file(tmp_path / "model.safetensors")
    name = "language_model.model.layers.0.mlp.down_proj.weight"
    save_file(weights | {name: weights[name][:, 1:].copy()}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"down_proj.weight .* no MLX format gives the 128"):
        load_engine(backend, tmp_path)


def test_a_checkpoint_is_not_quantised_twice(tmp_path):
    converted(HYBRID, tmp_path, 8)
    spec = ModelFiles.find(str(tmp_path)).spec
    assert spec.quantized(8) == spec
    with pytest.raises(StartupError, match="already 8-bit"):
        spec.quantized(4)
