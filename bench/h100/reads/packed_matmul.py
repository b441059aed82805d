"""Each block reads its own band of the weights, and writes its own part of the result.

Every band reads the tokens, and every tile of tokens reads the weights. Those blocks run side by
side and meet in the L2 cache, so both count once, as they do for XLA's own products.
"""

from ..hlo import ArrayType
from ..load import Load


def bytes_moved(operands: list[ArrayType], results: list[ArrayType], load: Load) -> int:
    return sum(array.nbytes for array in [*operands, *results])
