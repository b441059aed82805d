"""The CPU kernels, which live in `cpu`."""

from .cpu import can_multiply, delta_rule, load, matmul, paged_attention, use_huge_pages

__all__ = ["can_multiply", "delta_rule", "load", "matmul", "paged_attention", "use_huge_pages"]
