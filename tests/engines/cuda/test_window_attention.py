"""Hopper's attention over a sliding window, in the interpreter, against NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.attention import (
    TOLERANCE,
    attend,
    random_sinks,
    random_tokens,
    small_spec,
    worst_share_of_tolerance,
)
from tests.support.configs import CONFIG_DEEPSEEK_V4_FLASH
from twinkv_common.model.families import read_config
from twinkv_jax.cache.pool import NO_LANE, KvPool
from twinkv_jax.kernels import Kernels
from twinkv_jax.kernels.cuda import (
    decode_attention,
    prefill_attention,
    window_attention,
    window_prefill,
)
from twinkv_jax.kernels.xla import window as xla_window

HOPPER = frozenset({"window_attention", "window_prefill"})
KERNELS = Kernels(cpu=False, block=64, hopper=HOPPER, interpret=True)


@pytest.mark.parametrize(
    "starts",
    [
        pytest.param((0, 5, 64), id="rings that are partly written"),
        pytest.param((190, 192, 193), id="about the first wrap"),
        pytest.param((1000, 382, 446), id="drafts across the end of the ring and of a page"),
    ],
)
@pytest.mark.parametrize(
    ("count", "heads", "group", "dim", "has_sinks"),
    [
        (4, 1, 2, 32, False),
        pytest.param(1, 2, 4, 256, True, marks=pytest.mark.slow),
        pytest.param(100, 1, 3, 32, True, marks=pytest.mark.slow, id="a chunk"),
    ],
)
def test_each_token_attends_to_its_window(starts, count, heads, group, dim, has_sinks, monkeypatch):
    monkeypatch.delattr(xla_window, "window_attention")
    rng = np.random.default_rng(0)
    window, lanes = 192, [3, 0, 2]
    kv = random_tokens(rng, 2, 3, max(starts) + count, heads, dim)
    queries = rng.normal(size=(4, count, heads, group, dim)).astype(np.float32)
    sinks = random_sinks(rng, heads, group) if has_sinks else None
    rings = np.full((2, 4, window, heads, dim), np.nan, kv.dtype)
    own = random_tokens(rng, 2, 4, count, heads, dim)
    for row, start in enumerate(starts):
        # The values at the window's edge are large, so that one too many or too few shows.
        kv[1, row, max(start - window, 0) : max(start - window + min(count, 4) + 1, 0)] *= 30
        for position in range(start):
            rings[:, lanes[row], position % window] = kv[:, row, position]
        own[:, row] = kv[:, row, start : start + count]

    ours = KERNELS.window_attention(
        jnp.asarray(queries),
        KvPool(*jnp.asarray(rings.view(np.uint16))),
        KvPool(*jnp.asarray(own.view(np.uint16))),
        jnp.array([*lanes, NO_LANE]),
        jnp.array([*starts, 0]),
        sinks,
    )

    assert np.isfinite(ours).all()
    for row, start in enumerate(starts):
        for token in range(count):
            end = start + token + 1
            expected = attend(queries[row, token], *kv[:, row, max(end - window, 0) : end], sinks)
            np.testing.assert_allclose(ours[row, token], expected, atol=TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [window_attention, window_prefill])
def test_its_trial_passes(kernel):
    comparisons = kernel.trial(small_spec(sinks=True), "bfloat16", interpret=True)
    assert worst_share_of_tolerance(comparisons) < 0.7


@pytest.mark.parametrize(
    "kernel", [decode_attention, prefill_attention, window_attention, window_prefill]
)
def test_a_model_with_no_ordinary_attention_has_no_trial(kernel):
    assert kernel.trial(read_config(CONFIG_DEEPSEEK_V4_FLASH), "bfloat16", interpret=True) == []


def test_a_window_that_is_not_whole_pages_has_no_trial():
    assert window_attention.trial(small_spec(sliding_window=100), "bfloat16", interpret=True) == []
