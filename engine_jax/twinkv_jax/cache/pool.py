"""The form of the arrays in the cache.

They hold raw bits, because XLA on a CPU would convert a whole bfloat16 array to write to it.
"""

from typing import NamedTuple

from jax import Array, lax
from jax.typing import DTypeLike

PAGE = 64  # tokens

# A lane past the last. Gathers clip it and scatters drop it, so its row changes no state.
NO_LANE = 2**30

LayerState = dict[str, Array]  # under the names that the layer declares


class KvPool(NamedTuple):
    """One attention layer's pages, as the kernels take them."""

    keys: Array  # [pages, PAGE, kv_heads, head_dim]
    values: Array


def float_type(bits: Array) -> DTypeLike:
    """The type of the numbers that an array of bits holds."""
    return "float32" if bits.dtype.itemsize == 4 else "bfloat16"


def to_bits(x: Array, like: Array) -> Array:
    """Round `x` as the array `like` stores its numbers."""
    return lax.bitcast_convert_type(x.astype(float_type(like)), like.dtype)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, float_type(bits))


def read_lanes(array: Array, lanes: Array) -> Array:
    return array.at[lanes].get(mode="clip")


def write_lanes(array: Array, lanes: Array, rows: Array) -> Array:
    return array.at[lanes].set(rows, mode="drop")
