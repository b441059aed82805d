"""Reads compressed rows where they lie, as slices in the slots of the next group's tokens."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx

from twinkv_common.model import layers as declared
from twinkv_common.model.tensors import StateKey

from .sequence import KvBuffer


class CompressedRows(NamedTuple):
    """One compressor's rows in one layer. Only rows whose slices are all written may be read."""

    spec: declared.Compressor
    key: StateKey

    def pieces(self, kv: KvBuffer, count: int, most_rows: int | None = None) -> Iterator[mx.array]:
        """The first `count` rows, as some arrays of `[1, rows, dim]`.

        Each is a view, except that a row that lies in two blocks is a piece of its own.
        """
        rate = self.spec.rate
        edges = {0, count}
        if most_rows:
            edges.update(range(0, count, most_rows))
        for run in kv.runs(self._positions(0, count)):
            start = run.positions.start
            edges.update((start // rate - 1, (start - 1) // rate))
        for first, stop in pairwise(sorted(edges)):
            yield self.from_slices(kv.read(self.key, self._positions(first, stop)), 1)

    def positions_of(self, rows: mx.array) -> mx.array:
        """Where the slices of these rows are, in a new last axis."""
        rate = self.spec.rate
        return rows[..., None] * rate + mx.arange(rate, 2 * rate)

    def slices_at(self, kv: KvBuffer, positions: mx.array, length: int) -> mx.array:
        """A copy of the slices at these positions, which are all below `length`."""
        runs = kv.runs(range(length))
        slices: mx.array | None = None
        for block, _ in runs:
            own = positions
            if len(runs) > 1:
                own = mx.clip(positions - block.start, 0, block.size - 1)
            found = mx.take(block.arrays[self.key].reshape(block.size, -1), own, axis=0)
            if slices is not None:
                found = mx.where(positions[..., None] >= block.start, found, slices)
            slices = found
        assert slices is not None
        return slices

    def from_slices(self, slices: mx.array, batch: int) -> mx.array:
        """`[batch, rows, dim]`."""
        spec = self.spec
        return slices.reshape(batch, -1, spec.rate * spec.slice_dim)[..., : spec.dim]

    def to_slices(self, rows: mx.array) -> mx.array:
        """`[slices, slice_dim]`."""
        spec = self.spec
        padding = spec.rate * spec.slice_dim - spec.dim
        if padding:
            rows = mx.pad(rows, [(0, 0), (0, 0), (0, padding)])
        return rows.reshape(-1, spec.slice_dim)

    def _positions(self, first: int, stop: int) -> range:
        return range((first + 1) * self.spec.rate, (stop + 1) * self.spec.rate)
