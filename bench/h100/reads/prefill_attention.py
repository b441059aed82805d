"""Each tile of queries reads all the pages that it sees. No cache is modelled, though the tiles
read the same pages at much the same time."""

from twinkv_jax.cache.pages import pages_for

from ..hlo import ArrayType
from ..load import Load


def bytes_moved(operands: list[ArrayType], results: list[ArrayType], load: Load) -> int:
    queries, keys, values, *_ = operands
    outputs, log_totals = results[:2]
    rows, heads, parts, part_size, _ = queries.shape
    _, _, warpgroups, _, _ = outputs.shape
    tiles = parts // warpgroups
    slices = keys.shape[2] // heads  # warpgroups that share a wide head have the same queries
    # The shapes do not say how many query heads share a token. With one, the chunk is longest.
    tile_tokens = warpgroups // slices * part_size
    pages = sum(pages_for(load.context + (tile + 1) * tile_tokens) for tile in range(tiles))
    page_bytes = (keys.nbytes + values.nbytes) // keys.shape[0]
    return rows * pages * page_bytes + 2 * outputs.nbytes + log_totals.nbytes
