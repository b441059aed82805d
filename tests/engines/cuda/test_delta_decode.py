"""Hopper's decode kernel for the gated delta rule and its commit, interpreted, against NumPy."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

from tests.support.configs import CONFIG_27B
from twinkv_common.model.families import read_config
from twinkv_common.model.layers import GatedDelta, Norm
from twinkv_jax.cache.pool import NO_LANE
from twinkv_jax.kernels.cuda import delta_commit, delta_decode
from twinkv_jax.kernels.xla.delta_gates import GateWeights, Projected

HEAD = 128
SPEC = GatedDelta(
    width=64,
    key_heads=2,
    value_heads=4,
    key_dim=HEAD,
    value_dim=HEAD,
    kernel=4,
    norm=Norm(name="norm", size=HEAD, eps=1e-6),
)


def silu(x):
    return x / (1 + np.exp(-x))


def by_numpy(spec, weights, matrix, inputs, z, a, b):
    """One row in float64: each token's output, and the matrices after each token."""
    matrix = matrix.astype(np.float64)
    outputs, matrices = [], []
    for t in range(len(z)):
        window = inputs[t : t + spec.kernel].astype(np.float64)
        heads = silu((window * weights.convolution[:, 0].T).sum(0)).reshape(-1, HEAD)
        unit = heads / np.sqrt((heads**2).sum(-1, keepdims=True) + 1e-6)
        output = []
        for h in range(spec.value_heads):
            key_head = h * spec.key_heads // spec.value_heads
            q, k = unit[key_head], unit[spec.key_heads + key_head]
            v = heads[2 * spec.key_heads + h]
            step = np.logaddexp(0, a[t, h] + weights.dt_bias[h])
            matrix[h] *= np.exp(-np.exp(weights.a_log[h]) * step)
            matrix[h] += np.outer(k, v - k @ matrix[h]) / (1 + np.exp(-b[t, h]))
            read = q @ matrix[h] / np.sqrt(HEAD)
            output.append(read / np.sqrt((read**2).mean() + spec.norm.eps) * weights.norm)
        outputs.append(np.concatenate(output) * silu(z[t]))
        matrices.append(matrix.copy())
    return np.array(outputs), matrices


@pytest.mark.parametrize(
    ("spec", "dtype", "tokens", "kept"),
    [
        (SPEC, "bfloat16", 4, [2, 0, 4, 0]),
        pytest.param(SPEC, "float32", 1, [1, 0, 0, 1], marks=pytest.mark.slow),
        pytest.param(
            replace(SPEC, value_heads=6), "float32", 8, [8, 0, 1, 5], marks=pytest.mark.slow
        ),
    ],
)
def test_a_pass_and_its_commit_match_numpy(spec, dtype, tokens, kept):
    normal = partial(np.random.default_rng(1).standard_normal, dtype=np.float32)
    dtype = jax.numpy.dtype(dtype)
    heads = spec.value_heads
    lanes = np.array([3, NO_LANE, 0, 2], np.int32)
    kept = np.array(kept, np.int32)
    weights = GateWeights(
        normal((spec.conv_width, 1, spec.kernel)), normal(heads) - 2, normal(heads), normal(HEAD)
    )
    widths = (spec.conv_width, heads * HEAD, heads, heads)
    projected = Projected(*(normal((4, tokens, width)) for width in widths))
    projected.a[0, 0, :2] = 100, -100  # both ends of the softplus
    matrix = normal((5, heads, HEAD, HEAD))
    earlier = normal((5, spec.kernel - 1, spec.conv_width)).astype(dtype)
    matrix[[1, 4]] = earlier[[1, 4]] = np.nan  # the lanes that no row has
    for product in projected:
        product[1] = np.nan
    bits = f"uint{8 * dtype.itemsize}"
    state = {"matrix": matrix, "conv_inputs": earlier.view(bits)}

    mix = jax.jit(partial(delta_decode.mix, spec, interpret=True))
    mixed, conv_inputs, updates = mix(weights, state, projected, lanes)
    commit = jax.jit(partial(delta_commit.commit, interpret=True))
    after = commit(state, conv_inputs, updates, np.where(kept > 0, lanes, NO_LANE), kept)

    mixed = np.asarray(mixed, np.float32)
    assert not mixed[1].any()
    expected_matrix, expected_inputs = matrix.copy(), earlier.copy()
    for row in (0, 2, 3):
        lane = lanes[row]
        qkv, *gates = (product[row] for product in projected)
        inputs = np.concatenate([earlier[lane], qkv.astype(dtype)])
        outputs, matrices = by_numpy(spec, weights, matrix[lane], inputs, *gates)
        rounding = float(jax.numpy.finfo(dtype).eps)
        np.testing.assert_allclose(mixed[row], outputs, rtol=rounding, atol=1e-4)
        if kept[row]:
            expected_matrix[lane] = matrices[kept[row] - 1]
            expected_inputs[lane] = inputs[kept[row] :][: spec.kernel - 1]
    np.testing.assert_allclose(after["matrix"], expected_matrix, atol=1e-5)
    np.testing.assert_array_equal(after["conv_inputs"], expected_inputs.view(bits))


def test_other_heads_and_longer_rows_are_left_to_xla():
    assert delta_decode.serves(SPEC, 8)
    assert not delta_decode.serves(SPEC, 16)
    assert not delta_decode.serves(replace(SPEC, value_dim=64), 1)


@pytest.mark.slow
def test_it_passes_its_trial():
    comparisons = delta_decode.trial(read_config(CONFIG_27B), "bfloat16", interpret=True)
    assert comparisons
    for ours, expected, tolerance in comparisons:
        np.testing.assert_allclose(
            np.asarray(ours, np.float32), np.asarray(expected, np.float32), rtol=0, atol=tolerance
        )
