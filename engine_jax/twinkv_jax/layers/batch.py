"""What the layers know of a step's rows, and how that gets to the device.

Tokens and batch metadata share one array, so a forward pass makes one copy to the device.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from twinkv_common.model.rope import Rope

from ..cache.pages import Allocation
from ..cache.pool import NO_LANE, PAGE, read_lanes
from .rope import Rotation

CHAINED = -1  # stands for the token that the row's lane sampled last

# The columns of a packed row. Its tokens follow these, and then its pages.
_LANE, _START, _COUNT, _TOKENS = range(4)


class Shape(NamedTuple):
    """The padded size of a batch. Each shape has its own compiled programs."""

    rows: int
    tokens: int  # in each row
    pages: int  # in each row's table


class BatchRow(NamedTuple):
    lane: int
    tokens: Sequence[int]
    sequence: Allocation


class Batch(NamedTuple):
    """Where each row stands. A row of padding has a count of 0 and the lane `NO_LANE`."""

    tokens: Array  # [B, T]
    lanes: Array  # [B]
    starts: Array  # [B], the tokens already cached
    counts: Array  # [B], the real tokens in this step
    table: Array  # [B, pages]
    # These are computed once for a step. XLA would compute them again for each head of each layer.
    rotations: tuple[Rotation, ...] = ()

    @property
    def positions(self) -> Array:
        return self.starts[:, None] + jnp.arange(self.tokens.shape[1])

    @property
    def ends(self) -> Array:
        return self.starts + self.counts

    @property
    def is_real(self) -> Array:
        """`[B, T]`, false on padding."""
        return jnp.arange(self.tokens.shape[1]) < self.counts[:, None]

    def with_rotations(self, ropes: Iterable[Rope]) -> "Batch":
        return self._replace(rotations=tuple(Rotation.at(rope, self.positions) for rope in ropes))

    def rotation(self, rope: Rope) -> Rotation:
        return next(rotation for rotation in self.rotations if rotation.rope == rope)

    def keeping(self, counts: Array) -> "Batch":
        """The batch with only so many tokens of each row. A row that keeps none is padding."""
        return self._replace(counts=counts, lanes=jnp.where(counts > 0, self.lanes, NO_LANE))

    def slots(self, page_count: int) -> tuple[Array, Array]:
        """Each token's page and offset. Padding is past the last page, so its write is dropped."""
        pages = jnp.take_along_axis(self.table, self.positions // PAGE, axis=1, mode="clip")
        return jnp.where(self.is_real, pages, page_count), self.positions % PAGE

    def write_ring(self, rings: Array, new: Array) -> Array:
        """Write each row's real tokens to its lane's ring, or the last ones if not all fit."""
        window = rings.shape[1]
        is_kept = self.is_real & (self.positions >= self.ends[:, None] - window)
        lanes = jnp.where(is_kept, self.lanes[:, None], NO_LANE)
        return rings.at[lanes, self.positions % window].set(new, mode="drop")

    def last_of(self, x: Array) -> Array:
        """From `x [B, T, width]`, the vector of each row's last real token, as `[B, 1, width]`."""
        return jnp.take_along_axis(x, jnp.maximum(self.counts - 1, 0)[:, None, None], axis=1)


def join_tokens(parts: Sequence[Array]) -> Array:
    """Several batches' `[B, T, width]` as one array, so that a matrix is read once for them all."""
    if len(parts) == 1:
        return parts[0]
    return jnp.concatenate([part.reshape(1, -1, part.shape[-1]) for part in parts], 1)


def joined_ids(batches: Sequence[Batch]) -> Array:
    """The batches' tokens, in the places where `join_tokens` puts their vectors."""
    return join_tokens([batch.tokens[..., None] for batch in batches])[..., 0]


def split_tokens(joined: Array, batches: Sequence[Batch]) -> list[Array]:
    """Each batch's `[B, T, width]`, from what `join_tokens` made or a product with it."""
    if len(batches) == 1:
        return [joined]
    ends = np.cumsum([batch.tokens.size for batch in batches])
    parts = jnp.split(joined, ends[:-1], 1)
    return [
        part.reshape(*batch.tokens.shape, -1) for part, batch in zip(parts, batches, strict=True)
    ]


def pack_batch(rows: Sequence[BatchRow], shape: Shape) -> np.ndarray:
    """Run on the host."""
    table = _TOKENS + shape.tokens
    packed = np.zeros((shape.rows, table + shape.pages), np.int32)
    packed[:, _LANE] = NO_LANE
    for line, row in zip(packed, rows, strict=False):
        line[_LANE] = row.lane
        line[_START] = row.sequence.length
        line[_COUNT] = len(row.tokens)
        line[_TOKENS : _TOKENS + len(row.tokens)] = row.tokens
        pages = row.sequence.pages[: shape.pages]
        line[table : table + len(pages)] = pages
    return packed


def unpack_batch(packed: Array, shape: Shape, last_tokens: Array) -> Batch:
    """Run on the device, which holds each lane's last sample in `last_tokens`."""
    table = _TOKENS + shape.tokens
    lanes = packed[:, _LANE]
    tokens = packed[:, _TOKENS:table]
    return Batch(
        tokens=jnp.where(tokens == CHAINED, read_lanes(last_tokens, lanes)[:, None], tokens),
        lanes=lanes,
        starts=packed[:, _START],
        counts=packed[:, _COUNT],
        table=packed[:, table:],
    )
