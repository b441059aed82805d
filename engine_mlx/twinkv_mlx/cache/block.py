"""A block: the per-token state of a run of positions, in contiguous arrays."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from twinkv_common.model.spec import ModelSpec
from twinkv_common.model.tensors import Export, State, StateKey

from .state import dtype_of


class ArrayShape(NamedTuple):
    """A layer's states that share an export also share an array, so that they take one write.

    It is `[members, kv_heads, tokens, channels]`. Packed bytes go four to a uint32, as in MLX.
    """

    members: int
    heads: int
    channels: int
    dtype: mx.Dtype

    def zeros(self, tokens: int) -> mx.array:
        return mx.zeros((self.members, self.heads, tokens, self.channels), self.dtype)


def heads_and_channels(state: State) -> tuple[int, int]:
    """A token's state that has no axis of heads counts as one head."""
    return math.prod(state.shape[:-1]), state.shape[-1]


def array_keys(export: Export) -> list[StateKey]:
    """The keys of the arrays that hold a per-token export: one for each of its layers.

    They have the name that the states declare, without any number that the export adds to it.
    """
    layers = sorted({key.layer for key in export.members})
    return [StateKey(layer, export.state.export) for layer in layers]


def array_shapes(spec: ModelSpec, dtype: mx.Dtype) -> dict[StateKey, ArrayShape]:
    shapes = {}
    for export in spec.exports.values():
        state = export.state
        if not state.per_token:
            continue
        keys = array_keys(export)
        members = len(export.members) // len(keys)
        heads, channels = heads_and_channels(state)
        if state.packed:
            shape = ArrayShape(members, heads, channels // mx.uint32.size, mx.uint32)
        else:
            shape = ArrayShape(members, heads, channels, dtype_of(state, dtype))
        shapes.update(dict.fromkeys(keys, shape))
    return shapes


@dataclass(eq=False)
class Block:
    """Sequences refer to the block and not to its arrays, so they see each write and each growth.

    Only the device thread uses it.
    """

    start: int  # the position of its first token
    size: int = 0  # how many tokens the arrays have room for
    arrays: dict[StateKey, mx.array] = field(default_factory=dict)

    def write(self, key: StateKey, position: int, tokens: mx.array) -> None:
        """MLX writes in place, unless something still refers to the array or to a slice of it."""
        first = position - self.start
        count = tokens.shape[2]
        if count == self.size:
            # MLX would take `tokens` for the array, and a slice keeps its whole buffer alive.
            tokens = mx.contiguous(tokens)
        self.arrays[key][:, :, first : first + count] = tokens


class Run(NamedTuple):
    """Some consecutive tokens in one block."""

    block: Block
    positions: range

    def read(self, key: StateKey, member: int | None = None) -> mx.array:
        """A view of all the array's members, or of one. Either has four axes."""
        members = slice(None) if member is None else slice(member, member + 1)
        first = self.positions.start - self.block.start
        return self.block.arrays[key][members, :, first : first + len(self.positions)]
