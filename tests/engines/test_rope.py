"""Both engines' rotations, against products of complex numbers."""

import jax
import mlx.core as mx
import numpy as np
import pytest

from twinkv_common.model.rope import Rope
from twinkv_jax.layers.rope import Rotation
from twinkv_mlx.layers.rope import Rotary

FREQUENCIES = (1.0, 0.1, 0.0)
POSITIONS = np.array([0, 3, 41], np.int32)
HEADS = np.random.default_rng(0).normal(size=(3, 2, 10)).astype(np.float32)


@pytest.mark.parametrize(
    ("interleaved", "trailing", "real", "imaginary"),
    [
        (False, False, [0, 1, 2], [3, 4, 5]),
        (True, False, [0, 2, 4], [1, 3, 5]),
        (True, True, [4, 6, 8], [5, 7, 9]),
    ],
)
def test_each_pair_turns_by_its_frequency(interleaved, trailing, real, imaginary):
    rope = Rope(FREQUENCIES, gain=1.5, interleaved=interleaved, trailing=trailing)
    turns = rope.gain * np.exp(1j * POSITIONS[:, None, None] * np.array(FREQUENCIES))
    turned = (HEADS[..., real] + 1j * HEADS[..., imaginary]) * turns
    expected = HEADS.copy()
    expected[..., real] = turned.real
    expected[..., imaginary] = turned.imag

    on_jax = jax.jit(lambda x, positions: Rotation.at(rope, positions).rotate(x))(HEADS, POSITIONS)
    rotary = Rotary(rope, head_dim=10)
    x = mx.array(HEADS[:, :, None])
    on_mlx = rotary.rotate(x, mx.array(POSITIONS))
    moved = rotary.move(rotary.rotate(x, mx.array(POSITIONS + 7)), -7)

    for ours in (on_jax, on_mlx[:, :, 0], moved[:, :, 0]):
        np.testing.assert_allclose(np.array(ours), expected, atol=1e-4)
