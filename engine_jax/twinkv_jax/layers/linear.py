"""A linear layer, with or without a bias."""

from jax import Array

from ..kernels import Kernels
from ..weights.packed import Tensors


def linear(kernels: Kernels, weights: Tensors, name: str, x: Array) -> Array:
    output = kernels.matmul(x, weights[f"{name}.weight"])
    if f"{name}.bias" in weights:
        output += weights[f"{name}.bias"]
    return output
