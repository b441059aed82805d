"""A product with a matrix of weights, which may be packed."""

from collections.abc import Callable

from jax import Array, lax

from ...weights.packed import Fp4, Fp8, Matrix, Packed, product_type, unpack
from .einsum import einsum


def matmul(x: Array, weight: Matrix, weight_first: bool) -> Array:
    if isinstance(weight, Packed | Fp8 | Fp4):
        if len(x) == 1:  # XLA fuses this into one pass, with no unpacked copy
            return (unpack(weight) * x).sum(-1)[None]
        weight = unpack(weight).astype(product_type(weight))
    x = x.astype(weight.dtype)
    if not weight_first:
        return einsum("ti,oi->to", x, weight)
    # For a few tokens this order is three times as fast on a CPU. XLA would swap it back.
    barrier: Callable[[Array], Array] = lax.optimization_barrier
    return barrier(einsum("oi,it->ot", weight, barrier(x.T))).T
