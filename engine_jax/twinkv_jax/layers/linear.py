"""Linear layers, with or without a bias."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..kernels import Kernels
from ..weights.joined import joined_name
from ..weights.packed import Tensors


def linear(kernels: Kernels, weights: Tensors, name: str, x: Array) -> Array:
    return _add_bias(weights, name, kernels.matmul(x, weights[f"{name}.weight"]))


def linears(
    kernels: Kernels, weights: Tensors, module: str, members: Sequence[str], x: Array
) -> list[Array]:
    """Several of a module's layers on one input, in one product if their matrices are joined."""
    names = [f"{module}.{member}" for member in members]
    joined = weights.get(joined_name(module, members))
    if joined is None:
        return [linear(kernels, weights, name, x) for name in names]
    products = jnp.split(kernels.matmul(x, joined.matrix), np.cumsum(joined.rows[:-1]), -1)
    return [_add_bias(weights, name, each) for name, each in zip(names, products, strict=True)]


def _add_bias(weights: Tensors, name: str, product: Array) -> Array:
    if f"{name}.bias" in weights:
        return jnp.add(product, weights[f"{name}.bias"])
    return product
