"""Only the tiles that have tokens read an expert, and each reads it once.

A tile has room for twice the mean load, so an expert is counted with one. The slots count once and
in full, though some are never used.
"""

from ..hlo import ArrayType
from ..load import Load


def bytes_moved(operands: list[ArrayType], results: list[ArrayType], load: Load) -> float:
    stacks = [array for array in operands if len(array.shape) == 3]
    others = [array for array in operands if len(array.shape) != 3]
    expert_bytes = sum(stack.nbytes / stack.shape[0] for stack in stacks)
    return load.experts * expert_bytes + sum(array.nbytes for array in [*others, *results])
