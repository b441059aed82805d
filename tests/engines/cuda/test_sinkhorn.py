"""Each way of running Sinkhorn's rounds, against NumPy in float64."""

import jax
import numpy as np
import pytest

from twinkv_jax.kernels import Kernels
from twinkv_jax.kernels.xla.sinkhorn import unrolled

ROUNDS = 20
EPS = 1e-3  # large enough to show where it is added
GPU = Kernels(cpu=False, block=64)
HOPPER = GPU._replace(hopper=frozenset({"sinkhorn"}), interpret=True)


def reference(logits):
    matrices = np.exp(logits.astype(np.float64))
    matrices = matrices / matrices.sum(-1, keepdims=True) + EPS
    for axis in [-2] + [-1, -2] * (ROUNDS - 1):
        matrices /= matrices.sum(axis, keepdims=True) + EPS
    return matrices


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(GPU.sinkhorn, id="looped"),
        pytest.param(unrolled, id="unrolled", marks=pytest.mark.slow),
        pytest.param(HOPPER.sinkhorn, id="hopper", marks=pytest.mark.slow),
    ],
)
def test_the_matrices_are_balanced_as_by_numpy(method):
    logits = 4 * np.random.default_rng(0).standard_normal((131, 4, 4), np.float32)
    ours = jax.jit(lambda each: method(each, ROUNDS, EPS))(logits)
    np.testing.assert_allclose(ours, reference(logits), atol=1e-5)


def test_only_a_cpu_gets_a_loop():
    traced = jax.jit(lambda each: GPU.sinkhorn(each, 3, EPS)).trace(np.ones((1, 4, 4), np.float32))
    for platform in ("cpu", "cuda"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("stablehlo.while" in text) == (platform == "cpu")
