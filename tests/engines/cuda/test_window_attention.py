"""Hopper's attention over a sliding window, in the interpreter, against NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.attention import (
    TOLERANCE,
    attend,
    random_tokens,
    small_spec,
    worst_share_of_tolerance,
)
from twinkv_jax.cache.pool import NO_LANE, KvPool
from twinkv_jax.kernels import Kernels
from twinkv_jax.kernels.cuda.window_attention import trial

KERNELS = Kernels(cpu=False, block=64, hopper=frozenset({"window_attention"}), interpret=True)


@pytest.mark.parametrize(
    "starts",
    [
        pytest.param((0, 5, 64), id="rings that are partly written"),
        pytest.param((190, 192, 193), id="about the first wrap"),
        pytest.param((1000, 382, 446), id="drafts across the end of the ring and of a page"),
    ],
)
@pytest.mark.parametrize(
    ("count", "heads", "group", "dim"),
    [(4, 1, 2, 32), pytest.param(1, 2, 4, 256, marks=pytest.mark.slow)],
)
def test_each_token_attends_to_its_window(starts, count, heads, group, dim):
    rng = np.random.default_rng(0)
    window, lanes = 192, [3, 0, 2]
    kv = random_tokens(rng, 2, 3, max(starts) + count, heads, dim)
    queries = rng.normal(size=(4, count, heads, group, dim)).astype(np.float32)
    rings = np.full((2, 4, window, heads, dim), np.nan, kv.dtype)
    own = random_tokens(rng, 2, 4, count, heads, dim)
    for row, start in enumerate(starts):
        # The values at the window's edge are large, so that one too many or too few shows.
        kv[1, row, max(start - window, 0) : max(start - window + count + 1, 0)] *= 30
        for position in range(start):
            rings[:, lanes[row], position % window] = kv[:, row, position]
        own[:, row] = kv[:, row, start : start + count]

    ours = KERNELS.window_attention(
        jnp.asarray(queries),
        KvPool(*jnp.asarray(rings.view(np.uint16))),
        KvPool(*jnp.asarray(own.view(np.uint16))),
        jnp.array([*lanes, NO_LANE]),
        jnp.array([*starts, 0]),
    )

    assert np.isfinite(ours).all()
    for row, start in enumerate(starts):
        for token in range(count):
            end = start + token + 1
            expected = attend(queries[row, token], *kv[:, row, max(end - window, 0) : end])
            np.testing.assert_allclose(ours[row, token], expected, atol=TOLERANCE)


@pytest.mark.slow
def test_its_trial_passes():
    assert worst_share_of_tolerance(trial(small_spec(), "bfloat16", interpret=True)) < 0.7


def test_a_window_that_is_not_whole_pages_has_no_trial():
    assert trial(small_spec(sliding_window=100), "bfloat16", interpret=True) == []
