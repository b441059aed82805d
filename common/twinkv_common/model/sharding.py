"""Tensor parallelism: what each rank holds, from the layers' declarations, for both engines.

A rank runs a narrower model of the same kind, with an all-reduce after each mixer and each
feed-forward part. Arrays here are of any library, so what joins them takes its `concatenate`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..errors import StartupError
from .layers import Attention, CompressedAttention
from .spec import ModelSpec
from .tensors import Split, per_rank

Concatenate = Callable[[list[Any], int], Any]


@dataclass(frozen=True)
class Sharding:
    """A model split over `tp_size` ranks. Any thread may use it."""

    spec: ModelSpec  # the whole model's
    tp_size: int

    @cached_property
    def local(self) -> ModelSpec:
        """The model that one rank runs."""
        spec = self.spec
        if self.tp_size == 1:
            return spec
        distinct_layers = dict.fromkeys(spec.layers)
        # If several counts do not divide, the refusal names the heads, which users know best.
        for layer in distinct_layers:
            if isinstance(layer.mixer, Attention | CompressedAttention):
                layer.mixer.sharded(self.tp_size)
        vocab = per_rank(spec.vocab, self.tp_size, "tokens")
        sharded = {layer: layer.sharded(self.tp_size) for layer in distinct_layers}
        local = replace(
            spec,
            vocab=vocab,
            layers=tuple(sharded[layer] for layer in spec.layers),
            mtp_head=spec.mtp_head and spec.mtp_head.sharded(self.tp_size),
        )
        broken = spec.packings.keys() - local.packings.keys()
        if broken:
            raise StartupError(
                f"--tensor-parallel {self.tp_size} would cut the quantised groups of {min(broken)}:"
                " choose a lower degree"
            )
        return local

    def part(self, name: str, array: Any, rank: int, concatenate: Concatenate) -> Any:
        """A rank's part of an export or a weight. Scales and biases go by their weight's name."""
        if self.tp_size == 1:
            return array
        weight = self.spec.weights.get(name)
        if weight and weight.first_rank_only and rank != 0:
            return array * 0
        split = self._split_of(name)
        if not split:
            return array
        count = self._distinct_parts(split)
        index = rank * count // self.tp_size
        if weight:
            whole, own = weight.shape[split.axis], self.local.weights[name].shape[split.axis]
            if own * count > whole:
                size = own * array.shape[split.axis] // whole  # in words or groups, if it is packed
                return _padded_slice(array, split.axis, index * size, size, concatenate)
        pieces = []
        for section in _sections(split, array):
            size = len(section) // count
            pieces.append(_slice(array, split.axis, section[index * size : (index + 1) * size]))
        return pieces[0] if len(pieces) == 1 else concatenate(pieces, split.axis)

    def whole(self, name: str, parts: Sequence[Any], concatenate: Concatenate) -> Any:
        """An export, from every rank's part of it."""
        split = self._split_of(name)
        if self.tp_size == 1 or not split:
            return parts[0]
        copies = self.tp_size // self._distinct_parts(split)
        pieces = [
            _slice(part, split.axis, section)
            for section in _sections(split, parts[0])
            for part in parts[::copies]
        ]
        return concatenate(pieces, split.axis)

    def _split_of(self, name: str) -> Split | None:
        if name in self.spec.weights:
            return self.spec.weights[name].split
        state = self.spec.exports[name].state
        if not state.split:
            return None
        # An export has more axes in front than its states, so the axis is counted from the end.
        axes = len(state.shape)
        return replace(state.split, axis=state.split.axis % axes - axes)

    def _distinct_parts(self, split: Split) -> int:
        return min(self.tp_size, split.most_parts or self.tp_size)


def _sections(split: Split, array: Any) -> list[range]:
    sections = []
    start = 0
    for relative_size in split.sections:
        size = array.shape[split.axis] * relative_size // sum(split.sections)
        sections.append(range(start, start + size))
        start += size
    return sections


def _padded_slice(array: Any, axis: int, start: int, size: int, concatenate: Concatenate) -> Any:
    """What lies past the array's end is zeros. In every format, a row of those gives zero."""
    indices = range(array.shape[axis])[start : start + size]
    zeros = (_slice(array, axis, range(size - len(indices))) * 0).astype(array.dtype)
    return concatenate([_slice(array, axis, indices), zeros], axis)


def _slice(array: Any, axis: int, indices: range) -> Any:
    index = [slice(None)] * array.ndim
    index[axis] = slice(indices.start, indices.stop)
    return array[tuple(index)]
