"""A quantised mixture of experts, as mlx-lm converts one, on both engines and on two ranks."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models import gemma4_text, gpt_oss, qwen3_moe
from mlx_lm.utils import quantize_model, save_config

from tests.support.engine_checks import TOKENS, converted, last_logits
from tests.support.models import BACKENDS, FIXTURES, load_engine


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tp_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_packed_experts_match_stock_mlx_lm(backend, tp_size, tmp_path):
    config = json.loads((FIXTURES / "golden" / "qwen3_moe" / "config.json").read_text())
    config |= {"hidden_size": 64, "head_dim": 32, "moe_intermediate_size": 128, "num_experts": 6}
    config |= {"rope_theta": 10000.0, "norm_topk_prob": True}
    mx.random.seed(0)
    model = qwen3_moe.Model(qwen3_moe.ModelArgs.from_dict(config))
    (plain := tmp_path / "plain").mkdir()
    mx.save_safetensors(str(plain / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (plain / "config.json").write_text(json.dumps(config))
    theirs = converted(plain, tmp_path, 4)
    ours = last_logits(load_engine(backend, tmp_path, tp_size=tp_size)[0])
    np.testing.assert_allclose(ours, theirs[[0, 2, 3]], atol=1e-3)


def random_conversion(folder, module, config, group, bits, mode):
    """Saves a packed model in which no bias is 0 and no scale is 1, and gives mlx-lm's logits."""
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(config))
    model.update(
        tree_map(lambda each: each + 0.1 * mx.random.normal(each.shape), model.parameters())
    )
    model, config = quantize_model(model, config, group, bits, mode)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    save_config(config, folder / "config.json")
    return np.array(model(mx.array([TOKENS]))[0, -4:])


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "module", "packing"),
    [("gpt_oss", gpt_oss, (32, 4, "mxfp4")), ("gemma4_moe", gemma4_text, (64, 4, "affine"))],
    ids=["gpt_oss", "gemma4_moe"],
)
def test_two_ranks_share_five_blocks_of_packed_units(backend, name, module, packing, tmp_path):
    config = json.loads((FIXTURES / "golden" / name / "config.json").read_text())
    config |= {"hidden_size": 64, "head_dim": 32, "intermediate_size": 320}
    if name == "gpt_oss":  # mlx-lm has a fixed limit, and reads the older keys for RoPE
        del config["rope_parameters"]
        config |= {
            "swiglu_limit": 7.0,
            "rope_theta": 500.0,
            "rope_scaling": {"rope_type": "default"},
        }
    else:
        del config["per_layer_config"]
        config |= {"moe_intermediate_size": 320, "global_head_dim": 32}
    theirs = random_conversion(tmp_path, module, config, *packing)
    ours = last_logits(load_engine(backend, tmp_path, tp_size=2)[0])
    np.testing.assert_allclose(ours, theirs[[0, 2, 3]], atol=1e-3)


def test_mlx_runs_unpacked_experts_in_16_bits_on_a_cpu():
    folder = FIXTURES / "golden" / "qwen3_moe"
    exact, narrow = (last_logits(load_engine("mlx", folder, t)[0]) for t in ("float32", "float16"))
    assert 0 < np.abs(narrow - exact).max() < 0.01 * np.abs(exact).max()
