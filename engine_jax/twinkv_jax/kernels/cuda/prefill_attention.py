"""Causal attention of a chunk of a prompt, over pages that are read in place.

A block takes one tile of queries. Where the tiles are too few to fill the card, as in a short turn
of a long conversation, each tile's pages are split among several blocks.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from twinkv_common.model.spec import ModelSpec

from ...cache.pool import PAGE, KvPool
from ..xla.attention import with_sinks
from . import attention_trial, decode_attention, flash
from .mosaic import Comparison

_LEAST_OCCUPANCY = 0.85  # the share of the card that has a block, over all waves of blocks
_FEWEST_PAGES = 4  # in a split; with fewer, its queries and results cost more than its pages


def serves(queries: Array, pool: KvPool) -> bool:
    """It leaves the decode kernel's shapes alone, which only that kernel's trial covers."""
    if decode_attention.serves(queries, pool):
        return False
    return flash.serves_heads(queries.shape[-1], pool.keys)


@partial(jax.jit, static_argnames="interpret")  # so that the layers share one lowering
def prefill_attention(
    queries: Array,
    pool: KvPool,
    table: Array,
    starts: Array,
    lengths: Array,
    sinks: Array | None = None,
    *,
    interpret: bool,
) -> Array:
    """As `Kernels.attention`."""
    with jax.named_scope("prefill_attention"):
        merged = attend_tiles(queries, pool, table, starts, lengths, interpret=interpret)
    return with_sinks(*flash.from_tiles(merged, queries.shape), sinks)


def attend_tiles(
    queries: Array,
    pool: KvPool,
    table: Array,
    starts: Array,
    lengths: Array,
    *,
    window: int | None = None,
    interpret: bool,
) -> flash.Partials:
    """With a `window`, a tile skips the pages that its first query no longer sees."""
    rows, count, heads, group, dim = queries.shape
    tiling = flash.Tiling.of(count * group, dim)
    splits = _splits(rows * tiling.tiles * heads, flash.resident_blocks(tiling, dim, interpret))

    # The last tiles see the most pages, so they start first.
    row, from_end, split = jnp.indices((rows, tiling.tiles, splits)).reshape(3, -1)
    tile = tiling.tiles - 1 - from_end
    start, length = starts[row], lengths[row]
    first_position = start + tile * tiling.size // group
    last_position = jnp.minimum(start + ((tile + 1) * tiling.size - 1) // group, length - 1)
    skipped = jnp.maximum(first_position - window + 1, 0) // PAGE if window else 0
    pages = jnp.where(first_position < length, last_position // PAGE + 1 - skipped, 0)
    span = jnp.maximum((pages + splits - 1) // splits, _FEWEST_PAGES)
    segments = flash.Segments(
        row=row,
        tile=tile,
        first_page=skipped + jnp.minimum(split * span, pages),
        end_page=skipped + jnp.minimum((split + 1) * span, pages),
        start=start,
        length=length,
    )
    bounds = jnp.arange(len(row) + 1)
    band = flash.Window(window, is_ring=False) if window else None
    partials = flash.attend_segments(
        queries, pool, table, segments, bounds, window=band, interpret=interpret
    )

    def by_tile(x: Array) -> Array:
        in_order = x.reshape(rows, tiling.tiles, splits, *x.shape[1:])[:, ::-1]
        return in_order.reshape(-1, *in_order.shape[2:])

    is_live = segments.end_page > segments.first_page
    return flash.merge(flash.Partials(*map(by_tile, partials)), by_tile(is_live))


def _splits(blocks: int, resident: int) -> int:
    """The fewest with which the last wave of blocks leaves little of the card idle."""
    splits = 1
    while True:
        waves = blocks * splits / resident
        if waves / math.ceil(waves) >= _LEAST_OCCUPANCY:
            return splits
        splits += 1


def trial(spec: ModelSpec, dtype: str, *, interpret: bool) -> list[Comparison]:
    """The shortest chunk, and a longer one with padding that starts far on, within a page."""

    def cases(heads: attention_trial.Heads) -> list[attention_trial.Case]:
        long = attention_trial.long_row(heads, tiles=heads.group, interpret=interpret)
        fewest = decode_attention.MOST_TOKENS + 1
        return [
            attention_trial.Case(tokens=fewest, starts=(0,), counts=(fewest,)),
            attention_trial.Case(tokens=128, starts=(long + 30,), counts=(100,)),
        ]

    kernel = partial(prefill_attention, interpret=interpret)
    return attention_trial.compare_paged(spec, dtype, kernel, serves, cases)
