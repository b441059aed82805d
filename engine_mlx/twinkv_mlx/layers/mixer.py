"""What the mixers have in common: the rows that they work on, and how they keep state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from twinkv_common.model.tensors import StateKey

from ..cache.sequence import KvBuffer
from ..cache.state import FrozenState, Tensors


@dataclass
class Segment:
    """One row's part of a step.

    A forward pass is tentative. It writes KV only past the sequence's end, and it leaves `state`
    as it is. Each layer with such state adds to `updates` a function, from a number of the row's
    tokens to the layer's tensors after them. So a draft or a dropped row needs no rewinding.
    """

    tokens: slice  # of the step's packed tokens
    position: int  # of its first token in the sequence
    kv: KvBuffer
    state: Tensors
    updates: list[Callable[[int], Tensors]] = field(default_factory=list)
    window_masks: dict[int, mx.array] = field(default_factory=dict)  # shared by the layers

    @property
    def count(self) -> int:
        return int(self.tokens.stop - self.tokens.start)

    def state_after(self, count: int) -> FrozenState:
        """The lane's state if it keeps the first `count` tokens, which is at least one."""
        tensors: dict[StateKey, mx.array] = {}
        for update in self.updates:
            tensors.update(update(count))
        return FrozenState(tensors, length=self.position + count)


class Mixer(ABC):
    """The part of a layer that looks at earlier tokens."""

    @abstractmethod
    def __call__(self, x: mx.array, segments: Sequence[Segment]) -> mx.array:
        """This rank's share of the output, before the all-reduce."""

    def from_declared(self, name: str, tensor: mx.array, length: int) -> mx.array:
        """A checkpoint's tensor after `length` tokens, in the layout that the layer works in."""
        return tensor

    def to_declared(self, name: str, tensor: mx.array, length: int) -> mx.array:
        """The inverse of `from_declared`."""
        return tensor

    def moved(self, name: str, tokens: mx.array, distance: int) -> mx.array:
        """Per-token state, as it would be `distance` positions further on."""
        return tokens
