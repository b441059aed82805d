"""Hopper's decode attention, in the interpreter, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.attention import check_paged, small_spec, worst_share_of_tolerance
from twinkv_jax.kernels.cuda import flash
from twinkv_jax.kernels.cuda.decode_attention import _merge_by_row, decode_attention, trial


@pytest.mark.parametrize(
    ("starts", "counts"),
    [
        pytest.param((1900, 63, 64, 0, 0), (4, 1, 1, 1, 0), id="ragged"),
        pytest.param((0, 300, 254, 0, 127), (0, 0, 4, 3, 2), id="a draft across a split"),
        pytest.param((124, 252, 124, 0, 0), (4, 4, 4, 0, 0), id="rows that end with their blocks"),
        pytest.param((0, 0, 0, 0, 0), (0, 0, 0, 0, 0), id="only padding"),
    ],
)
def test_each_row_attends_to_its_own_live_tokens(starts, counts):
    check_paged(decode_attention, tokens=4, starts=starts, counts=counts, heads=1, group=3, dim=64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "group", "dim"),
    [(1, 1, 16), (1, 6, 256), (8, 8, 256), (8, 16, 128), (5, 13, 96), (2, 7, 80), (3, 5, 32)],
)
def test_head_shapes(tokens, group, dim):
    rows = {"starts": (700, 60, 0), "counts": (tokens, tokens, 0)}
    check_paged(decode_attention, tokens=tokens, heads=2, group=group, dim=dim, **rows)


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "dim"), [(1, 64), (8, 512)])
def test_sinks_and_heads_that_two_warpgroups_share(tokens, dim):
    rows = {"starts": (300, 60, 130, 0), "counts": (tokens, tokens, 1, 0)}
    check_paged(decode_attention, tokens=tokens, heads=2, group=8, dim=dim, sinks=True, **rows)


@pytest.mark.slow
def test_a_whole_card_of_blocks(monkeypatch):
    monkeypatch.setattr(flash, "_INTERPRETER_PROCESSORS", 132)
    rows = {"starts": (70, 9000, 3, 640), "counts": (1, 1, 1, 1)}
    check_paged(decode_attention, tokens=1, heads=4, group=2, dim=32, **rows)


@pytest.mark.slow
def test_its_trial_passes():
    assert worst_share_of_tolerance(trial(small_spec(sinks=True), "bfloat16", interpret=True)) < 0.7


@pytest.mark.parametrize(
    ("dtype", "dim"), [("float32", 32), ("bfloat16", 24), ("bfloat16", 272), ("bfloat16", 768)]
)
def test_a_model_that_it_cannot_serve_has_no_trial(dtype, dim):
    assert trial(small_spec(head_dim=dim), dtype, interpret=True) == []


def test_a_row_of_nan_stays_so_and_spoils_no_other():
    outputs = jnp.array([np.nan, 1, 3, np.nan]).reshape(4, 1, 1, 1)  # the last was never written
    partials = flash.Partials(outputs, log_totals=jnp.zeros((4, 1, 1)))
    owns = jnp.array([[1, 0, 0, 0], [0, 1, 1, 0]], bool)
    merged = jax.jit(_merge_by_row)(partials, owns, jnp.array([0, 1, 1, 1]))
    np.testing.assert_allclose(merged.outputs.ravel(), [np.nan, 2], rtol=1e-6)
