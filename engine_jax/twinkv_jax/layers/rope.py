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
        dims = 2 * len(self.rope.frequencies)
        start = x.shape[-1] - dims if self.rope.trailing else 0
        before, pairs, after = jnp.split(x, [start, start + dims], -1)
        if self.rope.interleaved:
            rotated = self._rotate_pairs(pairs[..., 0::2], pairs[..., 1::2])
            rotated = [jnp.stack(rotated, -1).reshape(pairs.shape)]
        else:
            rotated = self._rotate_pairs(*jnp.split(pairs, 2, -1))
        return jnp.concatenate([before, *rotated, after], -1)

    def _rotate_pairs(self, first: Array, second: Array) -> list[Array]:
        return [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
