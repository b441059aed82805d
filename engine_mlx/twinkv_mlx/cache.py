"""What a sequence and a lane hold."""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from twinkv_common.model.spec import ModelSpec


@dataclass
class KvBuffer:
    """One contiguous `[1, kv_heads, room, head_dim]` array of keys, and of values, per layer.

    Forks, growth and trims only change the numbers. `settle` then makes the arrays agree, so
    any run of them costs one copy.
    """

    arrays: list[mx.array]  # keys and values in turn
    length: int
    room: int
    borrowed: bool = False  # the arrays are still those of the sequence that this one forked from

    @property
    def settled(self) -> bool:
        return not self.borrowed and self.arrays[0].shape[2] == self.room

    def settle(self) -> None:
        for n, old in enumerate(self.arrays):
            _, heads, _, dim = old.shape
            new = mx.zeros((1, heads, self.room, dim), old.dtype)
            if self.length:
                new[:, :, : self.length] = old[:, :, : self.length]
                mx.eval(new)  # one at a time, so that two whole caches never stand side by side
            self.arrays[n] = new
        self.borrowed = False

    def append(self, layer: int, keys: mx.array, values: mx.array, start: int) -> list[mx.array]:
        """Write in place from `start`, and return the layer's live keys and values."""
        end = start + keys.shape[2]
        pair = self.arrays[2 * layer : 2 * layer + 2]
        for array, new in zip(pair, (keys, values), strict=True):
            array[:, :, start:end] = new
        return [array[:, :, :end] for array in pair]


class Recurrent(NamedTuple):
    """Never written in place, so a checkpoint is a reference to it.

    With an MTP head a state ends in one more, whose `matrix` is the last hidden vector.
    """

    matrix: mx.array  # [1, value_heads, value_dim, key_dim], float32
    window: mx.array  # [1, kernel - 1, conv_width]


def empty_arrays(spec: ModelSpec, dtype: mx.Dtype) -> list[mx.array]:
    count = 2 * spec.kv_layers
    return [mx.zeros((1, spec.kv_heads, 0, spec.head_dim), dtype) for _ in range(count)]


def empty_recurrent(spec: ModelSpec, dtype: mx.Dtype) -> list[Recurrent]:
    if not (d := spec.delta):
        return []
    matrix = mx.zeros((1, d.value_heads, d.value_dim, d.key_dim), mx.float32)
    window = mx.zeros((1, d.kernel - 1, d.conv_width), dtype)
    carry = Recurrent(mx.zeros((1, 1, spec.width), dtype), mx.zeros(0))
    return [Recurrent(matrix, window)] * spec.recurrent_layers.count(True) + [carry] * spec.mtp
