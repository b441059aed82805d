"""A block reads one head's matrix from its row's lane. It reads the query's and key's channels of
its key head, so those are read again by each head of a group."""

from ..hlo import ArrayType
from ..load import Load


def bytes_moved(operands: list[ArrayType], results: list[ArrayType], load: Load) -> int:
    lanes, matrices, lane_inputs, qkv, z, a, b, convolution, a_log, dt_bias, norm = operands[:11]
    lane_count, heads, _, head_size = matrices.shape
    rows = lanes.shape[0]
    all_channels = lane_inputs.nbytes // lane_count + qkv.nbytes // rows + convolution.nbytes
    convolved = all_channels * heads * 3 * head_size // qkv.shape[-1]
    gates = (z.nbytes + a.nbytes + b.nbytes) // rows + a_log.nbytes + dt_bias.nbytes
    each_row = matrices.nbytes // lane_count + convolved + gates + heads * norm.nbytes
    return min(load.rows, rows) * each_row + sum(result.nbytes for result in results)
