"""The decode kernel's reads, with each row's ring as its pages."""

from twinkv_jax.cache.pool import PAGE

from ..hlo import ArrayType
from ..load import Load
from . import decode_attention


def bytes_moved(operands: list[ArrayType], results: list[ArrayType], load: Load) -> int:
    _, ring_pages = operands[3].shape
    in_ring = min(load.context, ring_pages * PAGE)
    # The step's own token, which the decode kernel would read too, is not in the ring.
    return decode_attention.bytes_moved(operands, results, load._replace(context=in_ring - 1))
