"""Rotary position embedding."""

import mlx.core as mx

from twinkv_common.model.rope import Rope


class Rotary:
    """Rotates queries or keys."""

    def __init__(self, rope: Rope, head_dim: int) -> None:
        self._dims = 2 * len(rope.frequencies)
        self._start = head_dim - self._dims if rope.trailing else 0  # of the rotated dimensions
        self._interleaved = rope.interleaved
        # What MLX calls `freqs` is positions per radian.
        self._periods = mx.array([1 / each if each else mx.inf for each in rope.frequencies])
        self._gain: mx.array | None = None
        if rope.gain != 1:
            gains = [1.0] * head_dim
            gains[self._start : self._start + self._dims] = [rope.gain] * self._dims
            self._gain = mx.array(gains)

    def rotate(self, x: mx.array, positions: mx.array) -> mx.array:
        """`x` is `[tokens, heads, 1, head_dim]`, since MLX takes one position for each batch."""
        if self._gain is not None:
            x = x * self._gain.astype(x.dtype)
        if not self._start:
            return self._rotate_leading(x, positions)
        unrotated, trailing = mx.split(x, [self._start], axis=-1)
        return mx.concatenate([unrotated, self._rotate_leading(trailing, positions)], axis=-1)

    def move(self, keys: mx.array, distance: int) -> mx.array:
        """Keys that are already rotated, each moved by the same number of positions."""
        angles = distance / self._periods
        before, pairs, after = mx.split(keys, [self._start, self._start + self._dims], axis=-1)
        if self._interleaved:
            moved = _rotate_pairs(pairs[..., 0::2], pairs[..., 1::2], angles)
            moved = [mx.stack(moved, axis=-1).reshape(pairs.shape)]
        else:
            first, second = mx.split(pairs, 2, axis=-1)
            moved = _rotate_pairs(first, second, angles)
        return mx.concatenate([before, *moved, after], axis=-1).astype(keys.dtype)

    def _rotate_leading(self, x: mx.array, positions: mx.array) -> mx.array:
        return mx.fast.rope(
            x,
            self._dims,
            traditional=self._interleaved,
            base=None,
            scale=1.0,
            offset=positions,
            freqs=self._periods,
        )


def _rotate_pairs(first: mx.array, second: mx.array, angles: mx.array) -> list[mx.array]:
    cos = mx.cos(angles)
    sin = mx.sin(angles)
    return [first * cos - second * sin, second * cos + first * sin]
