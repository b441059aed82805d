"""Hopper's kernels for the gated delta rule over many tokens, interpreted, against NumPy."""

import jax
import numpy as np
import pytest

from tests.support.configs import CONFIG_27B
from twinkv_common.model.families import read_config
from twinkv_jax.cache.pool import NO_LANE
from twinkv_jax.kernels import Kernels
from twinkv_jax.kernels.cuda import delta_chunks
from twinkv_jax.kernels.xla.delta import DeltaInputs

HEAD = 128
HOPPER = Kernels(cpu=False, block=128, hopper=frozenset({"delta_chunks"}), interpret=True)
ROUNDING = 2**-8  # half a step of bfloat16


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def random_inputs(rows, tokens, key_heads, heads, shared=0.5, decay=0.02):
    """The larger `shared`, the more alike the keys."""
    rng = np.random.default_rng(2)
    q, k = unit(rng.standard_normal((2, rows, tokens, key_heads, HEAD)) + shared)
    v = rng.standard_normal((rows, tokens, heads, HEAD))
    forgets, beta = rng.random((2, rows, tokens, heads))
    inputs = DeltaInputs(*(x.astype(np.float32) for x in (q, k, v, -decay * forgets, beta)))
    return inputs, rng.standard_normal((3, heads, HEAD, HEAD), np.float32)


def by_numpy(inputs, row, count, state):
    q, k, v, log_decay, beta = (x[row].astype(np.float64) for x in inputs)
    state = state.astype(np.float64)
    outputs = np.zeros(v[:count].shape)
    group = v.shape[1] // k.shape[1]
    for t, h in np.ndindex(outputs.shape[:2]):
        key = k[t, h // group]
        state[h] *= np.exp(log_decay[t, h])
        state[h] += beta[t, h] * np.outer(key, v[t, h] - key @ state[h])
        outputs[t, h] = q[t, h // group] @ state[h]
    return outputs, state


@jax.jit
def run(inputs, states, lanes, counts):
    return HOPPER.delta_rule(inputs.keeping(counts), states, lanes)


def assert_within_rounding(ours, expected):
    assert np.linalg.norm(ours - expected) < ROUNDING * np.linalg.norm(expected)
    assert np.abs(ours - expected).max() < 2 * ROUNDING * np.abs(expected).max()


def check(inputs, states, lanes, counts):
    unused = sorted(set(range(len(states))) - set(lanes))
    states[unused[0]] = np.nan
    outputs, after = map(np.asarray, run(inputs, states, np.array(lanes), np.array(counts)))
    assert np.isfinite(outputs).all()
    np.testing.assert_array_equal(after[unused], states[unused])
    for row, (lane, count) in enumerate(zip(lanes, counts, strict=True)):
        if count:
            expected, state = by_numpy(inputs, row, count, states[lane])
            assert_within_rounding(outputs[row, :count], expected)
            assert_within_rounding(after[lane], state)


@pytest.mark.parametrize(
    ("count", "shared", "decay"),
    [
        pytest.param(257, 30, 0, id="nearly one key"),
        pytest.param(320, 0.5, 0.02, id="whole", marks=pytest.mark.slow),
        pytest.param(129, 0, 30, id="forgets at once", marks=pytest.mark.slow),
    ],
)
def test_a_row_matches_numpy(count, shared, decay):
    check(*random_inputs(1, 320, 1, 2, shared, decay), lanes=[1], counts=[count])


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e-2, 1e5])
def test_small_and_large_values_keep_their_precision(size):
    inputs, states = random_inputs(1, 320, 1, 2)
    check(inputs._replace(v=inputs.v * size), states * size, lanes=[1], counts=[320])


@pytest.mark.slow
def test_a_warm_run_matches_a_cold_one():
    inputs, states = random_inputs(1, 320, 1, 2)
    lanes = np.array([1])
    cold, cold_states = run(inputs, states, lanes, np.array([320]))
    _, cached = run(inputs, states, lanes, np.array([101]))
    rest = DeltaInputs(*(np.roll(x, -101, 1) for x in inputs))
    warm, warm_states = run(rest, cached, lanes, np.array([219]))
    assert_within_rounding(warm[:, :219], cold[:, 101:])
    assert_within_rounding(warm_states[1], cold_states[1])


@pytest.mark.slow
def test_short_rows_and_padding_match_numpy():
    check(*random_inputs(3, 16, 2, 4), lanes=[2, NO_LANE, 0], counts=[16, 0, 3])


@pytest.mark.slow
def test_it_passes_its_trial():
    comparisons = delta_chunks.trial(read_config(CONFIG_27B), "bfloat16", interpret=True)
    assert comparisons
    for ours, expected, tolerance in comparisons:
        np.testing.assert_allclose(ours, expected, rtol=0, atol=tolerance)


def test_a_float32_model_does_without_it():
    assert not delta_chunks.trial(read_config(CONFIG_27B), "float32", interpret=True)
