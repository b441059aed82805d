"""Hopper's prefill attention, in the interpreter, against NumPy."""

import pytest

from tests.support.attention import check_paged, small_spec, worst_share_of_tolerance
from twinkv_jax.kernels.cuda import flash
from twinkv_jax.kernels.cuda.prefill_attention import prefill_attention, trial


@pytest.mark.parametrize(
    ("start", "count"),
    [
        pytest.param(0, 128, id="from the start"),
        pytest.param(0, 1, id="one real token"),
        pytest.param(22, 43, id="a tile that ends within a token, at a page's edge"),
        pytest.param(230, 100, id="a split that some queries do not see"),
        pytest.param(1700, 70, id="more pages than buffers"),
        pytest.param(90, 0, id="only padding"),
    ],
)
def test_each_token_attends_to_those_before_it(start, count):
    check_paged(
        prefill_attention, tokens=128, starts=[start], counts=[count], heads=1, group=3, dim=64
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "group", "dim"), [(16, 1, 16), (16, 6, 256), (64, 7, 128), (512, 1, 96)]
)
def test_head_shapes(tokens, group, dim):
    rows = {"starts": (600, 0), "counts": (tokens, tokens - 5)}
    check_paged(prefill_attention, tokens=tokens, heads=2, group=group, dim=dim, **rows)


@pytest.mark.slow
def test_sinks_and_heads_that_two_warpgroups_share():
    rows = {"starts": (180,), "counts": (19,)}
    check_paged(prefill_attention, tokens=24, heads=2, group=7, dim=512, sinks=True, **rows)


@pytest.mark.slow
def test_a_short_turn_of_a_long_conversation_on_a_whole_card(monkeypatch):
    monkeypatch.setattr(flash, "_INTERPRETER_PROCESSORS", 132)
    check_paged(prefill_attention, tokens=16, starts=[5000], counts=[11], heads=4, group=6, dim=32)


@pytest.mark.slow
def test_its_trial_passes():
    assert worst_share_of_tolerance(trial(small_spec(), "bfloat16", interpret=True)) < 0.7
