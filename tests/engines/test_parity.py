"""Both engines against logits recorded from transformers by `fixtures/golden/make.py`."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model
from safetensors.numpy import load_file, save_file

from tests.support.engine_checks import TOKENS, last_logits, worst_error
from tests.support.models import (
    BACKENDS,
    FIXTURES,
    HYBRID,
    empty_engine,
    load_engine,
    source_of,
)
from twinkv_common.errors import StartupError

each_backend = pytest.mark.parametrize("backend", BACKENDS)

QUICK = ["gemma3", "llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "tiny-hybrid"]
SLOW_ON_JAX = [  # which compiles for each model
    "deepseek_v4",
    "gemma4",
    "gemma4_moe",
    "gemma4_shared_kv",
    "gpt_oss",
    "ministral3",
    "mistral",
    "qwen3_5_moe",
    "qwen3_next",
]


@pytest.mark.parametrize(
    ("backend", "name"),
    [("mlx", name) for name in QUICK + SLOW_ON_JAX]
    + [("jax", name) for name in QUICK]
    + [pytest.param("jax", name, marks=pytest.mark.slow) for name in SLOW_ON_JAX],
)
def test_float32_logits_match_transformers(backend, name):
    assert worst_error(empty_engine(backend, name)[0], name) < 1e-3


@each_backend
def test_real_weights_match_transformers(backend):
    engine, _ = load_engine(backend, source_of("smollm2"), cache_bytes=32 << 20)
    assert worst_error(engine, "smollm2") < 1e-3


@each_backend
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
def test_bfloat16_strays_about_as_far_as_it_does_in_transformers(backend, name):
    theirs = load_file(FIXTURES / "golden" / f"{name}.safetensors")["bfloat16_error"]
    assert worst_error(load_engine(backend, source_of(name), "bfloat16")[0], name) < 2 * theirs


@each_backend
def test_an_mlx_conversion_does_not_get_its_norms_shifted_twice(backend, tmp_path):
    model, _ = load_model(HYBRID)
    mx.save_safetensors(str(tmp_path / "model.safetensors"), dict(tree_flatten(model.parameters())))
    shutil.copy(HYBRID / "config.json", tmp_path)
    assert worst_error(load_engine(backend, tmp_path)[0], "tiny-hybrid") < 1e-3


@each_backend
@pytest.mark.slow
def test_rope_traditional_pairs_neighbours_as_mlx_lm_does(backend, tmp_path):
    folder = shutil.copytree(source_of("llama"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]  # which mlx-lm's Llama does not read
    (folder / "config.json").write_text(json.dumps(config | {"rope_traditional": True}))
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    theirs = np.array(model(mx.array([TOKENS]))[0])[[-4, -2, -1]]
    np.testing.assert_allclose(last_logits(load_engine(backend, folder)[0]), theirs, atol=1e-3)


@each_backend
def test_an_untied_model_that_lacks_its_output_matrix_is_refused(backend, tmp_path):
    golden = FIXTURES / "golden" / "ministral3"
    weights = {}
    for file in golden.glob("*.safetensors"):
        weights |= load_file(file)
    del weights["lm_head.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    shutil.copy(golden / "config.json", tmp_path)
    with pytest.raises(StartupError, match="lack lm_head"):
        load_engine(backend, tmp_path)


@each_backend
@pytest.mark.parametrize("fault", ["missing", "misshapen"])
def test_weights_that_do_not_fit_the_config_are_named(backend, fault, tmp_path):
    weights, config = load_file(HYBRID / "model.safetensors"), (HYBRID / "config.json").read_text()
    config = json.loads(config)
    if fault == "missing":
        del weights["model.language_model.layers.1.mlp.up_proj.weight"]
    else:
        config["text_config"]["intermediate_size"] += 1
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=r"mlp\.\w+_proj\.weight"):
        load_engine(backend, tmp_path)
