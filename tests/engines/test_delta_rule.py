"""The gated delta rule in plain XLA, as a card with no kernel for it runs it."""

import jax
import numpy as np
import pytest

from twinkv_jax.kernels.xla.delta import DeltaInputs, delta_rule, invert_unit_lower


@pytest.mark.parametrize("size", [1, 2, 4, 64])
def test_a_triangle_is_inverted_as_numpy_inverts_it(size):
    rng = np.random.default_rng(0)
    keys = rng.standard_normal((3, size, 16)) + np.array([0, 1, 30])[:, None, None]
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    products = keys @ keys.swapaxes(1, 2)
    expected = np.linalg.inv(np.eye(size) + np.tril(products, -1))
    ours = jax.jit(invert_unit_lower)(products.astype(np.float32))
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_only_a_cpu_solves_row_by_row():
    vectors, gates = np.zeros((1, 64, 2, 16), np.float32), np.zeros((1, 64, 2), np.float32)
    inputs = DeltaInputs(vectors, vectors, vectors, gates, gates)
    traced = jax.jit(delta_rule).trace(inputs, np.zeros((1, 2, 16, 16), np.float32))
    assert "trsm" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "triangular_solve" not in traced.lower(lowering_platforms=("cuda",)).as_text()
