"""A sequence: the per-token state of one conversation, in contiguous arrays."""

from dataclasses import dataclass

import mlx.core as mx

from twinkv_common.model.spec import ModelSpec
from twinkv_common.model.tensors import StateKey

from .state import dtype_of


@dataclass
class KvBuffer:
    """One `[1, kv_heads, capacity, head_dim]` array for each per-token state.

    A fork, a growth or a trim changes only the numbers. `reallocate` then makes the arrays agree,
    so any run of them costs one copy. Only the device thread uses it.
    """

    arrays: dict[StateKey, mx.array]
    length: int
    capacity: int
    borrowed: bool  # whether the arrays are still those of the sequence that this one forked from

    @staticmethod
    def empty(spec: ModelSpec, dtype: mx.Dtype) -> "KvBuffer":
        arrays = {}
        for key, state in spec.states.items():
            if state.per_token:
                heads, head_dim = state.shape
                arrays[key] = mx.zeros((1, heads, 0, head_dim), dtype_of(state, dtype))
        return KvBuffer(arrays, length=0, capacity=0, borrowed=False)

    def fork(self, length: int, capacity: int) -> "KvBuffer":
        return KvBuffer(dict(self.arrays), length, capacity, borrowed=True)

    @property
    def growth(self) -> int:
        """How many tokens `reallocate` would add to the arrays. It is negative after a trim."""
        return self.capacity - next(iter(self.arrays.values())).shape[2]

    @property
    def needs_reallocation(self) -> bool:
        return self.borrowed or self.growth != 0

    def reallocate(self) -> None:
        """Move to arrays of the right capacity. It waits for the device if there is KV to copy."""
        for key, old in self.arrays.items():
            _, heads, _, head_dim = old.shape
            new = mx.zeros((1, heads, self.capacity, head_dim), old.dtype)
            if self.length:
                new[:, :, : self.length] = old[:, :, : self.length]
                mx.eval(new)  # One at a time, so that two whole caches never stand side by side.
            self.arrays[key] = new
        self.borrowed = False

    def write(self, key: StateKey, position: int, tokens: mx.array) -> None:
        """MLX writes in place, unless something still refers to the array or to a slice of it."""
        self.arrays[key][:, :, position : position + tokens.shape[2]] = tokens

    def read(self, key: StateKey, tokens: range) -> mx.array:
        return self.arrays[key][:, :, tokens.start : tokens.stop]

    def last_writes(self) -> list[mx.array]:
        """Scalars that depend on the last layer's arrays.

        Computing them does the writes that nothing else reads, without holding the arrays.
        """
        last_layer = max(key.layer for key in self.arrays)
        return [
            array[0, 0, 0].sum() for key, array in self.arrays.items() if key.layer == last_layer
        ]
