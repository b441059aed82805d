"""Each live page of keys and values is read once, and each segment reads a tile of queries and
writes a partial result."""

from twinkv_jax.cache.pages import pages_for

from ..hlo import ArrayType
from ..load import Load

_TABLE_ENTRY_BYTES = 4


def bytes_moved(operands: list[ArrayType], results: list[ArrayType], load: Load) -> int:
    _, keys, values, _, segments, bounds = operands[:6]
    outputs, log_totals = results[:2]
    pool_pages, _, heads, _ = keys.shape
    page_bytes = (keys.nbytes + values.nbytes) // pool_pages + heads * _TABLE_ENTRY_BYTES
    pages = load.rows * pages_for(load.context + 1)
    plan_bytes = heads * (segments.nbytes + bounds.nbytes)
    return pages * page_bytes + plan_bytes + 2 * outputs.nbytes + log_totals.nbytes
