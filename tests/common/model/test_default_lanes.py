from dataclasses import replace
from functools import partial

import pytest

from tests.support.configs import CONFIG_27B, CONFIG_GEMMA4_31B
from twinkv_common.errors import StartupError
from twinkv_common.model.default_lanes import default_lanes
from twinkv_common.model.families import read_config
from twinkv_common.model.sizing import Device, size_for

SPEC = replace(read_config(CONFIG_27B), mtp=True)
# JAX may use 90% of a card.
H100 = Device("cuda", "", int(0.9 * 81_000 * 2**20))
RTX_4090 = Device("cuda", "", int(0.9 * 24_000 * 2**20))


def limits(spec, device, **flags):
    limits_with = partial(size_for, spec, device, speculate="auto", **flags)
    return limits_with(default_lanes(device, limits_with))


def test_the_27b_in_bfloat16_gets_32_lanes_on_an_h100():
    assert limits(SPEC, H100).lanes == 32


def test_a_24_gb_card_keeps_its_memory_for_the_context():
    chosen = limits(SPEC.quantized(4), RTX_4090)
    assert chosen.lanes < 32 and chosen.ctx >= 32_768


@pytest.mark.parametrize("kind", ["cpu", "metal"])
def test_other_devices_get_four(kind):
    assert limits(SPEC, Device(kind, "", 512 << 30)).lanes == 4


def test_a_context_that_fits_only_four_lanes_still_starts():
    longest = size_for(SPEC, replace(H100, free_bytes=64 << 30), 4, speculate="auto").ctx
    chosen = limits(SPEC, replace(H100, free_bytes=64 << 30), ctx=longest)
    assert (chosen.lanes, chosen.ctx) == (4, longest)


def test_a_refusal_is_for_the_fewest_lanes():
    with pytest.raises(StartupError) as with_four:
        size_for(SPEC, RTX_4090, 4, speculate="auto")
    with pytest.raises(StartupError) as by_default:
        limits(SPEC, RTX_4090)
    assert str(by_default.value) == str(with_four.value)


def test_large_checkpoints_do_not_count_towards_an_ample_context():
    assert limits(read_config(CONFIG_GEMMA4_31B), H100).ctx >= 65_536
