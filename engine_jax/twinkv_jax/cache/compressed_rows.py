"""A compressor's rows, which the page pool holds in slices. `Compressor.states` has the layout."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from .pool import PAGE, from_bits


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CompressedRows:
    """The closed rows of each sequence in a batch, once a step's slices are written."""

    pool: Array  # [pages, PAGE, slice_dim]
    table: Array  # [B, pages]
    counts: Array  # [B]
    last: Array  # [B, dim], the bits of the one row that is not wholly in the pool
    rate: int = field(metadata={"static": True})

    @property
    def capacity(self) -> int:
        """No sequence that fits the table has more rows."""
        return max(self.table.shape[1] * PAGE // self.rate, 1)

    @property
    def row_bytes(self) -> int:
        return self.last.shape[-1] * self.last.dtype.itemsize

    def visible_from(self, positions: Array) -> Array:
        """`[B, T, 1]`: how many rows the queries at `positions [B, T]` see."""
        return (positions[..., None] + 1) // self.rate

    def read(self, indices: Array) -> Array:
        """The rows `indices [B, S]`, as `[B, S, dim]`. Those that are not closed are zeros."""
        run = math.gcd(self.rate, PAGE)  # so many slices of a row are always side by side
        runs = self.pool.reshape(len(self.pool), PAGE // run, -1)
        positions = (indices[..., None] + 1) * self.rate + jnp.arange(0, self.rate, run)
        positions = positions.reshape(len(indices), -1)
        pages = jnp.take_along_axis(self.table, positions // PAGE, axis=1, mode="clip")
        stored = runs.at[pages, positions % PAGE // run].get(mode="clip")
        stored = stored.reshape(*indices.shape, -1)[..., : self.last.shape[-1]]

        newer_rows = (self.counts[:, None] - 1 - indices)[..., None]
        # Past its length a page holds any bits, NaN among them, which a zero weight cannot hide.
        unstored = jnp.where(newer_rows == 0, self.last[:, None], 0)
        return from_bits(jnp.where(newer_rows > 0, stored, unstored))


def slices_of(rows: Array, rate: int, slice_dim: int) -> Array:
    """`rows [B, S, dim]` as tokens keep them: `[B, S * rate, slice_dim]`."""
    padded = jnp.pad(rows, [(0, 0), (0, 0), (0, rate * slice_dim - rows.shape[-1])])
    return padded.reshape(len(rows), -1, slice_dim)
