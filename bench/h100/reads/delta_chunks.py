"""Both kernels read a key head's queries and keys once for each block that uses them. The second
has two blocks for each head, which share the values and the state but read all else twice."""

from ..hlo import ArrayType
from ..load import Load

_HEAD = 128
_BLOCKS_PER_HEAD = 2


def bytes_moved(operands: list[ArrayType], results: list[ArrayType], load: Load) -> int:
    q, k, *others = operands
    heads = results[1].shape[1]
    queries_and_keys = (q.nbytes + k.nbytes) * heads * _HEAD // q.shape[-1]
    written = sum(result.nbytes for result in results)
    is_solving = results[0] == results[1]
    if is_solving:
        return queries_and_keys + sum(gate.nbytes for gate in others[:2]) + written
    v, from_start, transform, scores, state = others[:5]
    each_block = queries_and_keys + from_start.nbytes + transform.nbytes + scores.nbytes
    return _BLOCKS_PER_HEAD * each_block + v.nbytes + state.nbytes + written
