"""Gemma 3's configs, in the forms that are published."""

import json

import pytest

from tests.support.configs import CONFIG_GEMMA3_27B
from tests.support.models import FIXTURES
from twinkv_common.errors import StartupError
from twinkv_common.model.families import read_config
from twinkv_common.model.formats import AFFINE
from twinkv_common.model.sizing import Device, size_for

GIB = 2**30
TINY = json.loads((FIXTURES / "golden" / "gemma3" / "config.json").read_text())
SPEC_27B = read_config(CONFIG_GEMMA3_27B)


def test_the_27b_keeps_only_the_windows_of_its_52_sliding_layers():
    assert SPEC_27B.weight_bytes(1) == 27_009_346_304  # the parameters that transformers counts
    one_layer = 2 * 16 * 128 * 2
    assert SPEC_27B.token_bytes(2) == 10 * one_layer
    assert SPEC_27B.checkpoint_bytes(2) == 52 * 1024 * one_layer
    assert size_for(SPEC_27B, Device("cuda", "", 70 * GIB), 4).ctx == 131_072
    assert size_for(SPEC_27B.quantized(4), Device("cuda", "", 22 * GIB), 4).ctx > 50_000


def test_the_older_keys_give_the_model_that_transformers_5_describes():
    older = TINY | {
        "layer_types": None,
        "rope_parameters": None,
        "rope_theta": 5000.0,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    }
    newer = TINY | {"sliding_window_pattern": None}
    assert read_config(older) == read_config(newer)
    assert [layer.mixer.window for layer in read_config(older).layers] == [
        24,
        24,
        None,
        24,
    ]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
            'rope_scaling.rope_type="dynamic"',
        ),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"quantization": {"bits": 7}}, "7-bit"),
        ({"quantization": {"bits": 4, "mode": "mxfp4", "group_size": 32}}, "mxfp4"),
        ({"quantization": {"bits": 4, "model.embed_tokens": {"bits": 16}}}, "16-bit"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "AWQ"),
    ],
)
def test_what_the_layers_cannot_express_is_left_to_mlx_lm_by_name(change, named):
    assert named in read_config(TINY | change, [AFFINE]).generic.refusal


def test_an_option_that_mlx_lm_would_ignore_is_refused_whatever_the_format():
    change = {"attn_logit_softcapping": 50.0, "quantization": {"bits": 7}}
    with pytest.raises(StartupError, match=r"attn_logit_softcapping=50\.0 is not supported: use"):
        read_config(TINY | change)


def test_a_slide_is_refused_for_the_windows():
    with pytest.raises(StartupError, match=r"sliding windows .* use rebuild"):
        size_for(SPEC_27B, Device("cuda", "", 70 * GIB), 4, slides=True)
