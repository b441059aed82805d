"""What start-up makes of published configs, before any weights are read."""

import pytest

from tests.support import configs
from twinkv_common.errors import StartupError
from twinkv_common.model.families import read_config
from twinkv_common.model.sharding import Sharding
from twinkv_common.model.sizing import Device, size_for
from twinkv_mlx.support import SUPPORT


@pytest.mark.parametrize(
    "config",
    [configs.CONFIG_GEMMA4_26B, configs.CONFIG_QWEN3_CODER_NEXT, configs.CONFIG_GPT_OSS_20B],
)
def test_quantize_leaves_a_router_alone(config):
    spec = read_config(config | {"quantization_config": None}).quantized(4)
    experts = spec.layers[0].experts
    assert f"layers.0.{experts.name}.up_proj.weight" in spec.packings
    assert f"layers.0.{experts.router.name}.weight" not in spec.packings


def test_qwens_fp8_is_refused_on_mlx_before_the_download():
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    spec = read_config(configs.CONFIG_QWEN3_CODER_NEXT | fp8, SUPPORT.formats)
    assert not spec.generic and not spec.formats <= SUPPORT.formats


@pytest.mark.parametrize(("units", "per_rank"), [(768, 96), (704, 128), (2880, 384), (512, 64)])
def test_eight_ranks_pad_an_expert_only_where_that_is_cheap_or_needed(units, per_rank):
    spec = read_config(
        configs.CONFIG_35B
        | {"text_config": configs.CONFIG_35B["text_config"] | {"moe_intermediate_size": units}}
    )
    assert Sharding(spec, 8).local.layers[0].experts.units == per_rank


def test_a_window_that_holds_the_whole_context_is_no_window():
    config = configs.CONFIG_DEVSTRAL_SMALL_2["text_config"] | {
        "model_type": "qwen2",
        "rope_parameters": None,
        "max_position_embeddings": 4096,
        "use_sliding_window": True,
    }
    assert not read_config(config | {"sliding_window": 4096}).generic
    with pytest.raises(StartupError, match="use_sliding_window"):
        read_config(config | {"sliding_window": 4095})


def test_a_refusal_offers_fewer_bits_and_says_that_its_sizes_are_a_ranks():
    spec = read_config(configs.CONFIG_GEMMA4_26B).quantized(8)
    with pytest.raises(StartupError, match=r"on each of 2 ranks, .* use --quantize 4"):
        size_for(spec, Device("cuda", "", 10 << 30), lanes=4, tp_size=2)
