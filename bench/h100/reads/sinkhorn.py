"""Each token's matrix is read and written once."""

from ..hlo import ArrayType
from ..load import Load


def bytes_moved(operands: list[ArrayType], results: list[ArrayType], load: Load) -> int:
    return 2 * operands[0].nbytes
