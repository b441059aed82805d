"""What the mixers have in common: the rows that they work on, and how they keep state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import mlx.core as mx

from twinkv_common.model.tensors import StateKey

from ..cache.sequence import KvBuffer
from ..cache.state import FrozenState, Stack, StackedStates, Tensors

T = TypeVar("T")


@dataclass(eq=False)
class RowGroup:
    """Neighbouring rows of one length, which a recurrence or a window takes as one batch.

    A forward pass is tentative, and leaves `state` as it is. Each layer with such state adds to
    `updates` a function, from a number of tokens for each row to the layer's tensors after them,
    whose first axis is the rows. So a draft or a dropped row needs no rewinding.
    """

    tokens: slice  # of the step's packed tokens
    rows: int
    state: StackedStates
    updates: list[Callable[[Sequence[int]], Tensors]] = field(default_factory=list)
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def count(self) -> int:
        """The number of tokens in each row."""
        return int(self.tokens.stop - self.tokens.start) // self.rows

    def part_of(self, packed: mx.array) -> mx.array:
        """`[rows, count, channels]`, from the step's `[1, tokens, channels]`."""
        return packed[:, self.tokens].reshape(self.rows, self.count, packed.shape[-1])

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """What the layers share, made by the first that asks for it."""
        if key not in self._shared:
            self._shared[key] = make()
        found: T = self._shared[key]
        return found


@dataclass
class Segment:
    """One row's part of a step. It writes KV only past the sequence's end, so it can be dropped."""

    tokens: slice  # of the step's packed tokens
    position: int  # of its first token in the sequence
    kv: KvBuffer
    group: RowGroup

    @property
    def count(self) -> int:
        return int(self.tokens.stop - self.tokens.start)

    @property
    def row(self) -> int:
        """Its place in its group."""
        return int(self.tokens.start - self.group.tokens.start) // self.count


def groups_of(segments: Iterable[Segment]) -> list[RowGroup]:
    return list(dict.fromkeys(segment.group for segment in segments))


def states_after(
    segments: Mapping[int, Segment], kept: Mapping[int, int]
) -> dict[int, FrozenState]:
    """Each lane's state if it keeps so many of its segment's tokens, which is at least one."""
    states = {}
    for group in groups_of(segments[lane] for lane in kept):
        members = {lane: segments[lane] for lane in kept if segments[lane].group is group}
        counts = [1] * group.rows  # No lane will refer to the rows that keep nothing.
        for lane, segment in members.items():
            counts[segment.row] = kept[lane]
        stack = Stack(_merged(update(counts) for update in group.updates))
        for lane, segment in members.items():
            length = segment.position + kept[lane]
            if group.rows > 1 and stack.tensors:
                states[lane] = FrozenState({}, length, stack, segment.row)
            else:
                states[lane] = FrozenState(stack.tensors, length)
    return states


def _merged(parts: Iterable[Tensors]) -> dict[StateKey, mx.array]:
    return {key: tensor for part in parts for key, tensor in part.items()}


class Mixer(ABC):
    """The part of a layer that looks at earlier tokens."""

    @abstractmethod
    def __call__(self, x: mx.array, segments: Sequence[Segment]) -> mx.array:
        """This rank's share of the output, before the all-reduce."""

    def from_declared(self, name: str, tensor: mx.array, length: int) -> mx.array:
        """A checkpoint's tensor after `length` tokens, in the layout that the layer works in."""
        return tensor[None]

    def to_declared(self, name: str, tensor: mx.array, length: int) -> mx.array:
        """The inverse of `from_declared`."""
        return tensor[0]
