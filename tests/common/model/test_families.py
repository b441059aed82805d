"""Configs in the forms that their makers publish, against the forms that transformers writes."""

import copy
import json
import math

import pytest
import transformers

from tests.support import configs
from twinkv_common.errors import StartupError
from twinkv_common.model.families import read_config

V4 = configs.CONFIG_DEEPSEEK_V4_FLASH
DEVSTRAL = configs.CONFIG_DEVSTRAL_SMALL_2
GEMMA4 = configs.CONFIG_GEMMA4_26B
# Each with the parameters of its text model, as transformers counts them.
PUBLISHED = {
    "DeepSeek V4 Flash": (V4, 284_334_567_511),
    "gpt-oss-20b": (configs.CONFIG_GPT_OSS_20B, 20_914_757_184),
    "Gemma 4 26B-A4B": (GEMMA4, 25_233_141_790),
    "Gemma 4 31B": (configs.CONFIG_GEMMA4_31B, 30_697_345_340),
    "Qwen3-Coder-Next": (configs.CONFIG_QWEN3_CODER_NEXT, 79_674_391_296),
    "Devstral Small 2": (DEVSTRAL, 23_572_403_200),
}


def with_text(config, **changes):
    return config | {"text_config": config["text_config"] | changes}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_config_that_transformers_rewrites_is_the_same_model(name):
    config, _ = PUBLISHED[name]
    theirs = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    spec = read_config(config)
    rewritten = read_config(json.loads(theirs.to_json_string()))
    assert not spec.generic
    assert rewritten == spec


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_weights_are_as_many_as_in_transformers(name):
    config, parameters = PUBLISHED[name]
    weights = read_config(config).weights.values()
    assert sum(math.prod(weight.shape) for weight in weights) == parameters


def test_a_mistral_3_may_hold_a_plain_mistral():
    plain = with_text(DEVSTRAL, model_type="mistral", rope_parameters=None, rms_norm_eps=1e-5)
    assert read_config(plain).layers == read_config(plain["text_config"]).layers


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (with_text(DEVSTRAL, model_type="mistral4"), 'model_type="mistral4"'),
        (with_text(GEMMA4, num_hidden_layers=31), "sliding_attention last"),
    ],
)
def test_what_only_mlx_lm_implements_is_left_to_it_by_name(config, named):
    assert named in read_config(config).generic.refusal


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"compress_ratios": [4, 128]}, "compress_ratios has 2 entries for 43 layers"),
        ({"compress_ratios": [16] * 43}, "compress_ratios=16"),
        ({"topk_method": "group_limited_greedy"}, "topk_method"),
        ({"swiglu_limit": 0}, "swiglu_limit"),
        ({"index_head_dim": 32}, "index_head_dim"),
        ({"o_groups": 7}, "o_groups"),
        ({"num_experts_per_tok": 257}, "num_experts_per_tok"),
        ({"rope_theta": -1}, "rope_theta"),
        ({"index_topk": None}, "index_topk"),
    ],
)
def test_a_value_that_nothing_implements_is_refused_by_name(change, named):
    with pytest.raises(StartupError, match=named):
        read_config(V4 | change)
