"""Rotary position embeddings."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from twinkv_common.model.rope import Rope


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rotation:
    """The cosines and sines of some positions, under one RoPE."""

    cos: Array  # [..., 1, pairs], which broadcasts over the heads
    sin: Array
    rope: Rope = field(metadata={"static": True})

    @staticmethod
    def at(rope: Rope, positions: Array) -> "Rotation":
        angles = positions[..., None, None] * jnp.array(rope.frequencies)
        return Rotation(cos=rope.gain * jnp.cos(angles), sin=rope.gain * jnp.sin(angles), rope=rope)

    def rotate(self, x: Array) -> Array:
        """Rotate `x [..., heads, head_dim]`."""
        pairs = len(self.rope.frequencies)
        first, second, unrotated = jnp.split(x, [pairs, 2 * pairs], -1)
        rotated = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return jnp.concatenate([*rotated, unrotated], -1)
