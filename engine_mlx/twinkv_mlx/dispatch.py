"""Which kernel MLX gives an attention call on Metal, as its source has it.

A fused kernel writes no scores. Any other call writes `heads x queries x context` of them. MLX
fuses neither attention over packed KV, nor anything on the CPU.
"""

from functools import cache

import mlx.core as mx

from twinkv_common.model.apple_chips import AppleChip
from twinkv_common.model.draft_widths import METAL_DECODE_TOKENS, widest_fused_check

# A call with few queries goes to the vector kernel, and any other to the full kernel. Both take
# sinks. Neither takes heads of 512.
_VECTOR_HEAD_DIMS = (64, 96, 128, 192, 256)
_FORCED_VECTOR_HEAD_DIMS = (192,)
_FULL_HEAD_DIMS = (64, 72, 80, 96, 128)
_FORCED_HEAD_DIMS = (192, 256)
_MATRIX_UNIT_GENERATION = 5
_MATRIX_UNIT_QUERIES = 1024
_MATRIX_UNIT_HEAD_DIM = 256


@cache
def metal_chip() -> AppleChip | None:
    """None if MLX runs on the CPU."""
    if not mx.metal.is_available():
        return None
    return AppleChip.named(str(mx.device_info()["device_name"]))


def has_vector_kernel(head_dim: int) -> bool:
    return head_dim in _VECTOR_HEAD_DIMS


def has_fused_attention(queries: int, head_dim: int, gqa_factor: int, itemsize: int) -> bool:
    """Whether there is a kernel, which MLX may use only if it is forced to."""
    if queries <= METAL_DECODE_TOKENS:
        return has_vector_kernel(head_dim) and queries <= widest_fused_check(gqa_factor)
    if head_dim in _FORCED_HEAD_DIMS:
        return itemsize == 2  # In float32, its tiles can pass a threadgroup's 32 KiB.
    return head_dim in _FULL_HEAD_DIMS


def must_force_fused(queries: int, head_dim: int) -> bool:
    """Whether MLX may rather write the scores, which is a little faster, unless it is forced."""
    if queries <= METAL_DECODE_TOKENS:
        return head_dim in _FORCED_VECTOR_HEAD_DIMS
    return head_dim in _FORCED_HEAD_DIMS


def has_matrix_kernel(queries: int, head_dim: int, chip: AppleChip) -> bool:
    """Whether such a call has a fused kernel for the GPU's matrix units, which is the fastest."""
    has_matrix_units = (chip.generation or 0) >= _MATRIX_UNIT_GENERATION
    is_served = head_dim == _MATRIX_UNIT_HEAD_DIM and queries >= _MATRIX_UNIT_QUERIES
    return has_matrix_units and is_served
