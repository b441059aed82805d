import pytest

from tests.support.configs import CONFIG_27B, CONFIG_DEEPSEEK_V4_FLASH, CONFIG_GEMMA4_31B
from twinkv_common.errors import StartupError
from twinkv_common.model.families import read_config
from twinkv_common.model.sizing import Device, size_for

GIB = 2**30
SPEC = read_config(CONFIG_27B)
V4_FLASH = read_config(CONFIG_DEEPSEEK_V4_FLASH)


def test_the_sizes_of_a_27b_hybrid():
    assert SPEC.token_bytes(2) == 64 * 1024
    assert SPEC.checkpoint_bytes(2) // SPEC.token_bytes(2) == 2349
    assert SPEC.weight_bytes(1) == pytest.approx(27e9, rel=0.01)


def test_the_default_context_is_the_most_that_fits():
    assert size_for(SPEC, Device("cuda", "", 125 * GIB), 4).ctx == 262144
    tight = size_for(SPEC, Device("metal", "", 60 * GIB), 4)
    assert 50_000 < tight.ctx < tight.cache_tokens < 100_000


@pytest.mark.parametrize(
    ("free", "flags", "fix"),
    [
        (24, {}, "smaller model"),
        (80, {"ctx": 300_000}, "at most 262144"),
        (80, {"ctx": 100_000, "cache_bytes": GIB}, "raise --cache-memory"),
        (80, {"cache_bytes": 70 * GIB}, "--cache-memory"),
    ],
)
def test_what_cannot_fit_is_refused_with_a_fix(free, flags, fix):
    with pytest.raises(StartupError, match=fix):
        size_for(SPEC, Device("cuda", "", free * GIB), 4, **flags)


def test_a_model_that_cannot_fit_is_told_the_flag_that_would_help():
    with pytest.raises(StartupError, match=r"needs 50.7 GiB, but 24.0 GiB .* --quantize 4 \(14.1"):
        size_for(SPEC, Device("cuda", "", 24 << 30), 4)
    assert size_for(SPEC.quantized(4), Device("cuda", "", 24 << 30), 4).ctx > 100_000


def test_eight_ranks_share_the_weights_and_copy_the_four_kv_heads():
    with pytest.raises(StartupError, match="needs as many devices, and there are 4"):
        size_for(SPEC, Device("cuda", "", 24 * GIB, 4), 4, tp_size=8)
    limits = size_for(SPEC, Device("cuda", "", 24 * GIB, 8), 4, tp_size=8)
    assert limits.cache_bytes // limits.cache_tokens == SPEC.token_bytes(2) // 4


@pytest.mark.parametrize("tp_size", [1, 8])
def test_every_rank_keeps_all_of_compressed_attentions_state(tp_size):
    limits = size_for(V4_FLASH, Device("cuda", "", 400 * GIB, 8), 4, tp_size=tp_size)
    # 21 layers have a row of 512 and a key of 128 for 4 tokens, and 20 have a row for 128.
    assert limits.cache_bytes // limits.cache_tokens == 2 * (21 * 640 // 4 + 20 * 512 // 128)
    windows = 43 * 128 * 512 * 2
    assert windows < limits.checkpoint_bytes < 1.1 * windows


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"slides": True}, "compressed rows would keep the dropped tokens: use rebuild"),
        ({"tp_size": 3}, "64 query heads"),
        ({"tp_size": 16}, "8 output groups"),
    ],
)
def test_what_compressed_attention_cannot_do_is_refused(flags, cause):
    with pytest.raises(StartupError, match=cause):
        size_for(V4_FLASH, Device("cuda", "", 400 * GIB), 4, **flags)


def test_a_cpu_has_a_short_context_though_two_checkpoints_pass_its_usual_cache():
    limits = size_for(read_config(CONFIG_GEMMA4_31B), Device("cpu", "", 400 * GIB), 4)
    assert limits.checkpoint_bytes > GIB and limits.ctx == 8192


@pytest.mark.parametrize("tp_size", [1, 2])
def test_a_model_that_is_too_large_for_its_cards_is_told_how_many_it_needs(tp_size):
    with pytest.raises(StartupError, match=r"use --tensor-parallel 4 \(on 4 such cards\), or"):
        size_for(V4_FLASH, Device("cuda", "", 71 * GIB, tp_size), 4, tp_size=tp_size)
    assert size_for(V4_FLASH, Device("cuda", "", 71 * GIB, 4), 4, tp_size=4).ctx == 2**20
    with pytest.raises(StartupError, match="free: use a smaller model"):
        size_for(V4_FLASH, Device("metal", "", 71 * GIB), 4)
