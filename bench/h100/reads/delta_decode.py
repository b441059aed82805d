"""A block reads one head's matrix from its row's lane. It reads the query's and key's channels of
its key head, so those are read again by each head of a group."""

from ..hlo import ArrayType
from ..load import Load


def bytes_moved(operands: list[ArrayType], results: list[ArrayType], load: Load) -> int:
    _, matrices, lane_inputs, qkvz, ab, convolution, a_log, dt_bias, norm = operands[:9]
    lane_count, heads, _, head_size = matrices.shape
    rows, tokens, _ = qkvz.shape
    conv_width = lane_inputs.shape[-1]
    projected_channel = tokens * qkvz.bits // 8
    channel = (lane_inputs.nbytes // lane_count + convolution.nbytes) // conv_width
    convolved = heads * 3 * head_size * (channel + projected_channel)
    gates = heads * head_size * projected_channel + ab.nbytes // rows
    each_row = matrices.nbytes // lane_count + convolved + gates
    each_row += a_log.nbytes + dt_bias.nbytes + heads * norm.nbytes
    return min(load.rows, rows) * each_row + sum(result.nbytes for result in results)
