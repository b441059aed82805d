"""The named tensors that layers declare. Sizes, sharding and exports all derive from them."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..errors import StartupError

# Some families' norms scale by 1 + w and store w. For some of those, MLX's converter adds the 1.
UnitOffset = Literal["never", "always", "unless converted"]


@dataclass(frozen=True)
class Split:
    """How tensor parallelism splits a tensor among the ranks."""

    axis: int
    sections: tuple[int, ...] = (1,)  # relative sizes of joined tensors, which are each split
    most_parts: int | None = None  # with more ranks than this, neighbours hold copies of one part


@dataclass(frozen=True, kw_only=True)
class Weight:
    """A tensor of the weight files, in the shape that Hugging Face publishes."""

    shape: tuple[int, ...]
    # A vector is any small table of floats. Indices are integers, which engines hold as int32.
    role: Literal["matrix", "vector", "convolution", "indices"]
    float32: bool = False  # the model's type is too coarse for it
    split: Split | None = None  # None if every rank holds all of it
    first_rank_only: bool = False  # it is added before an all-reduce, so other ranks hold zeros
    packable: bool = False  # whether quantisation applies to it
    unit_offset: UnitOffset = "never"

    def needs_unit_offset(self, converted: bool) -> bool:
        """Whether the loader adds 1. `converted` says that the files are an MLX conversion."""
        if self.unit_offset == "unless converted":
            return not converted
        return self.unit_offset == "always"


@dataclass(frozen=True, kw_only=True)
class State:
    """What a layer remembers: for each token of a sequence, or once in each lane and checkpoint."""

    shape: tuple[int, ...]  # for one token, or for one checkpoint
    per_token: bool
    export: str  # the name of the exported tensor that holds it
    float32: bool = False  # else it has the model's type, unless it is packed
    packed: bool = False  # whether it is uint8, with scales and biases in other states
    split: Split | None = None
    stacked: bool = True  # whether its export has an axis of layers

    def nbytes(self, itemsize: int) -> int:
        if self.packed:
            return math.prod(self.shape)
        return math.prod(self.shape) * (4 if self.float32 else itemsize)


class StateKey(NamedTuple):
    layer: int  # an index into `ModelSpec.all_layers`
    name: str


@dataclass(frozen=True, kw_only=True)
class Export:
    """A tensor of the layout that the engines and the disk share.

    It is its members, stacked in order and reshaped to `leading + state.shape`. Per-token state
    has an axis of tokens between the two.
    """

    members: tuple[StateKey, ...]
    leading: tuple[int, ...]
    state: State  # the declaration that all the members share

    def shape(self, tokens: int = 0) -> tuple[int, ...]:
        if self.state.per_token:
            return (*self.leading, tokens, *self.state.shape)
        return (*self.leading, *self.state.shape)


def matrix(*shape: int, split: Split | None = None) -> Weight:
    return Weight(shape=shape, role="matrix", split=split, packable=True)


def column_parallel(
    name: str, inputs: int, outputs: int, *, bias: bool = False, split: Split | None = None
) -> dict[str, Weight]:
    """A linear layer of which each rank computes some outputs."""
    split = split or Split(axis=0)
    weights = {f"{name}.weight": matrix(outputs, inputs, split=split)}
    if bias:
        weights[f"{name}.bias"] = Weight(shape=(outputs,), role="vector", split=split)
    return weights


def row_parallel(name: str, inputs: int, outputs: int, *, bias: bool = False) -> dict[str, Weight]:
    """A linear layer of which each rank reads some inputs. An all-reduce follows it."""
    weights = {f"{name}.weight": matrix(outputs, inputs, split=Split(axis=-1))}
    if bias:
        weights[f"{name}.bias"] = Weight(shape=(outputs,), role="vector", first_rank_only=True)
    return weights


def prefixed(prefix: str, weights: dict[str, Weight]) -> dict[str, Weight]:
    return {f"{prefix}.{name}": weight for name, weight in weights.items()}


def per_rank(count: int, tp_size: int, what: str) -> int:
    """One rank's share of `count` heads or units. A refusal calls them `what`."""
    if count % tp_size:
        raise StartupError(
            f"--tensor-parallel {tp_size} does not divide the model's {count} {what}:"
            " choose a degree that does"
        )
    return count // tp_size
