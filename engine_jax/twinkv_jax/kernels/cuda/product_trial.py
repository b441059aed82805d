"""What the trials of `packed_matmul` and `grouped_matmul` share."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from twinkv_common.model.quantization import Packing
from twinkv_common.model.spec import ModelSpec

from ...weights.packed import Matrix, pack
from ..mlp import MlpMatrices
from .mosaic import PROCESSORS, Comparison
from .panels import PANEL
from .product import TILE_SIZES

_TOLERANCE = 0.02  # of the largest result. The two may round an activation differently.


def is_stack(spec: ModelSpec, name: str) -> bool:
    """Whether a weight is a matrix for each expert."""
    weight = spec.weights[name]
    return weight.role == "matrix" and len(weight.shape) == 3


def token_counts(width: int, interpret: bool) -> list[int]:
    """One for each size of tile, and on a card one that fills it with blocks of two panels."""
    counts = [size - 1 for size in TILE_SIZES]
    if not interpret:
        counts.append(max(TILE_SIZES) * math.ceil(PROCESSORS * 2 * PANEL / width) - 1)
    return counts


def random_tokens(count: int, width: int) -> Array:
    return jnp.asarray(np.random.default_rng(count).normal(size=(count, width)), jnp.bfloat16)


def random_matrix(shape: tuple[int, ...], packing: Packing | None, seed: int) -> Matrix:
    """Its magnitudes vary along both axes, so that a scale from the wrong group shows."""
    rng = np.random.default_rng(seed)
    magnitudes = rng.uniform(0.2, 2, (*shape[:-1], shape[-1] // 32)).repeat(32, -1)
    weights = rng.standard_normal(shape, np.float32) * magnitudes / np.sqrt(shape[-1])
    plain = jnp.asarray(weights, jnp.bfloat16)
    return pack(plain, packing) if packing else plain


def random_mlp(
    width: int, units: int, packing: Packing | None, stack: tuple[int, ...] = ()
) -> MlpMatrices:
    return MlpMatrices(
        gate=random_matrix((*stack, units, width), packing, seed=0),
        up=random_matrix((*stack, units, width), packing, seed=1),
        down=random_matrix((*stack, width, units), packing, seed=2),
    )


def random_biases(experts: int, units: int) -> tuple[Array, Array]:
    gate, up = np.random.default_rng(3).normal(size=(2, experts, units))
    return jnp.asarray(gate, jnp.float32), jnp.asarray(up, jnp.float32)


def comparison(ours: Array, expected: Array) -> Comparison:
    return Comparison(ours, expected, _TOLERANCE * float(np.abs(expected).max()))
