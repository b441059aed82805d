"""Attention of a few new tokens in each row, over pages that are read in place.

The live pages of all rows are laid end to end and cut evenly among the card's blocks. So one long
row fills the card, and a short row beside it costs only its own pages. Rows of 5 and 3 pages, over
two blocks, make three segments:

    block 0: pages 0-3 of row 0        block 1: page 4 of row 0, then pages 0-2 of row 1
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from twinkv_common.model.draft_widths import check_widths
from twinkv_common.model.spec import ModelSpec

from ...cache.pool import PAGE, KvPool
from ..xla.attention import UNSEEN, with_sinks
from ..xla.einsum import einsum
from . import attention_trial, flash
from .mosaic import Comparison

MOST_TOKENS = 8
_FEWEST_PAGES = 2  # in a block; with fewer, its partial results cost as much as its pages


def serves(queries: Array, pool: KvPool) -> bool:
    _, count, _, group, dim = queries.shape
    fits_a_tile = count <= MOST_TOKENS and flash.Tiling.of(count * group, dim).tiles == 1
    return fits_a_tile and flash.serves_heads(dim, pool.keys)


@partial(jax.jit, static_argnames="interpret")  # so that the layers share one lowering
def decode_attention(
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
    lengths = jnp.where(lengths > starts, lengths, 0)  # a row of padding reads nothing
    with jax.named_scope("decode_attention"):
        merged = attend_rows(queries, pool, table, starts, lengths, interpret=interpret)
    return with_sinks(*flash.from_tiles(merged, queries.shape), sinks)


def attend_rows(
    queries: Array,
    pool: KvPool,
    table: Array,
    starts: Array,
    lengths: Array,
    *,
    window: flash.Window | None = None,
    interpret: bool,
) -> flash.Partials:
    """One tile of queries in each row. The plan is the same in each layer, so XLA makes it once."""
    rows, count, heads, group, dim = queries.shape
    resident = flash.resident_blocks(flash.Tiling.of(count * group, dim), dim, interpret)
    blocks = max(resident // heads, 1)

    pages = (lengths + PAGE - 1) // PAGE
    ends = jnp.cumsum(pages)
    offsets = ends - pages
    span = jnp.maximum((ends[-1] + blocks - 1) // blocks, _FEWEST_PAGES)

    # Each segment begins either the next block or the next row, so its index is their sum.
    first_pages = jnp.minimum(jnp.arange(blocks + 1) * span, ends[-1] - 1)
    bounds = jnp.arange(blocks + 1) + (ends <= first_pages[:, None]).sum(1)
    indices = jnp.arange(blocks + rows - 1)
    block = (bounds[1:] <= indices[:, None]).sum(1)
    row = jnp.minimum(indices - block, rows - 1)
    segments = flash.Segments(
        row=row,
        tile=jnp.zeros_like(row),
        first_page=jnp.clip(block * span - offsets[row], 0, pages[row]),
        end_page=jnp.clip((block + 1) * span - offsets[row], 0, pages[row]),
        start=starts[row],
        length=lengths[row],
    )
    partials = flash.attend_segments(
        queries, pool, table, segments, bounds, window=window, interpret=interpret
    )

    def has_pages(block_numbers: Array) -> Array:
        """For each row, whether it has any in these blocks."""
        first = block_numbers * span
        return jnp.maximum(first, offsets[:, None]) < jnp.minimum(first + span, ends[:, None])

    if rows > 1 and count > 1:
        return _merge_by_row(partials, has_pages(indices - jnp.arange(rows)[:, None]), row)
    # The gather is small here, and takes fewer kernels.
    of_rows = jnp.arange(rows)[:, None] + jnp.arange(blocks)
    gathered = flash.Partials(*(part[of_rows] for part in partials))
    return flash.merge(gathered, has_pages(jnp.arange(blocks)))


def _merge_by_row(partials: flash.Partials, owns: Array, row: Array) -> flash.Partials:
    """Combine the segments that each row `owns [rows, segments]`.

    Any row may span every block, so a gather would copy the outputs once for each row. A product
    reads them once.
    """
    log_totals = jnp.where(owns[:, :, None, None], partials.log_totals, UNSEEN)
    log_total = lax.reduce(log_totals, UNSEEN, jnp.logaddexp2, (1,))
    shares = jnp.exp2(partials.log_totals - log_total[row])
    scaled = shares[..., None] * partials.outputs
    # A zero weight cannot hide a NaN, which must spoil its own row and no other.
    is_finite = jnp.isfinite(scaled)
    outputs = einsum("rs,shqd->rhqd", owns.astype(scaled.dtype), jnp.where(is_finite, scaled, 0))
    is_spoiled = (owns[:, :, None, None] & ~is_finite.all(-1)).any(1)
    outputs = jnp.where(is_spoiled[..., None], jnp.nan, outputs)
    return flash.Partials(outputs=outputs, log_totals=log_total)


def trial(spec: ModelSpec, dtype: str, *, interpret: bool) -> list[Comparison]:
    """A long row, a short one and one of padding, with one token and with a draft."""

    def cases(heads: attention_trial.Heads) -> list[attention_trial.Case]:
        long = attention_trial.long_row(heads, tiles=1, interpret=interpret)
        widths = check_widths(spec, "cuda", by_cost=True)
        return [
            attention_trial.Case(tokens=1, starts=(long, 63, 0), counts=(1, 1, 0)),
            *(
                attention_trial.Case(tokens=width, starts=(254, 5, 0), counts=(width, 3, 0))
                for width in widths
            ),
        ]

    kernel = partial(decode_attention, interpret=interpret)
    return attention_trial.compare_paged(spec, dtype, kernel, serves, cases)
