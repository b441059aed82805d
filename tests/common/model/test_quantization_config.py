"""Each library's `quantization_config`: what is read, and what is refused by name."""

import pytest

from tests.support.configs import CONFIG_27B
from tests.support.gpu_formats import compressed_tensors
from twinkv_common.errors import StartupError
from twinkv_common.model.families import read_config

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
PACKED_INT4 = compressed_tensors("pack-quantized", **INT4)
NVFP4 = {"type": "float", "num_bits": 4, "group_size": 16}


def spec_with(settings):
    return read_config(CONFIG_27B | {"quantization_config": settings})


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "INT8"}}},
            "INT8",
        ),
        (compressed_tensors("nvfp4-pack-quantized", **NVFP4), "NVFP4"),
        (compressed_tensors("mxfp4-pack-quantized", **NVFP4 | {"group_size": 32}), "MXFP4"),
        (compressed_tensors("mxfp8-quantized", type="float", num_bits=8, group_size=32), "MXFP8"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "BITSANDBYTES"),
        ({"quant_method": "auto-round", "bits": 4}, "AUTO-ROUND"),
        (FP8 | {"weight_block_size": [32, 32]}, "blocks of [32, 32]"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "FP8 quantisation by GPTQModel"),
        (GPTQ | {"desc_act": True}, "act-order"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "words of int16"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"group_size": 16}, "groups of 16"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "mixes widths"),
        (compressed_tensors("int-quantized", type="int", num_bits=8), "INT8"),
        (compressed_tensors("pack-quantized", **INT4, actorder="group"), "act-order"),
        (PACKED_INT4 | {"transform_config": {"config_groups": {}}}, "transforms"),
        (PACKED_INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
    ],
)
def test_another_format_is_refused_by_name_in_one_line_with_the_fix(settings, named):
    with pytest.raises(StartupError) as refusal:
        spec_with(settings)
    cause, fix = str(refusal.value).split(" is not supported: use ")
    assert named in cause and "bfloat16" in fix and "\n" not in cause + fix


@pytest.mark.parametrize(
    "settings",
    [
        GPTQ | {"desc_act": True, "static_groups": True},
        GPTQ | {"desc_act": True, "group_size": -1},
        compressed_tensors("pack-quantized", **INT4, actorder="weight"),
    ],
)
def test_an_act_order_that_keeps_the_groups_in_place_is_read(settings):
    assert spec_with(settings).bits == 4


@pytest.mark.parametrize(
    "settings",
    [
        FP8 | {"modules_to_not_convert": ["model.language_model.layers.3.self_attn"]},
        GPTQ | {"dynamic": {"-:.*attn.*": {}}},
        PACKED_INT4 | {"ignore": [r"re:model\.language_model\.layers\.3\.self_attn.*"]},
    ],
)
def test_before_the_download_the_config_says_what_is_packed(settings):
    packings = spec_with(settings).packings
    assert "layers.3.mlp.up_proj.weight" in packings
    unpacked = {"layers.3.self_attn.q_proj.weight", "embed_tokens.weight", "lm_head.weight"}
    assert not unpacked & packings.keys()
