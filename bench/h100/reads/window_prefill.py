"""Each tile of queries reads at most its row's pages. The shapes do not say how many of those the
window hides, so this counts them all. No cache is modelled."""

from ..hlo import ArrayType
from ..load import Load


def bytes_moved(operands: list[ArrayType], results: list[ArrayType], load: Load) -> int:
    queries, keys, values, *_ = operands
    outputs, log_totals = results[:2]
    _, _, warpgroups, _, _ = outputs.shape
    tiles = queries.shape[2] // warpgroups
    return tiles * (keys.nbytes + values.nbytes) + 2 * outputs.nbytes + log_totals.nbytes
