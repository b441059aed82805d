"""Each row's lane has its matrices read and written once, and its convolution's inputs replaced.
Every token is counted as kept, and each head reads its key head's keys."""

from ..hlo import ArrayType
from ..load import Load


def bytes_moved(operands: list[ArrayType], results: list[ArrayType], load: Load) -> int:
    lanes, _, _, _, values, decays = operands[:6]
    rows = lanes.shape[0]
    lane = sum(state.nbytes // state.shape[0] for state in results[:2])
    return min(load.rows, rows) * (2 * lane + (2 * values.nbytes + decays.nbytes) // rows)
