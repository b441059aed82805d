"""A product with packed weights, which are unpacked only in registers."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from twinkv_common.model.layers import MlpAndExperts
from twinkv_common.model.quantization import Packing
from twinkv_common.model.spec import ModelSpec

from ...weights.packed import Fp4, Fp8, Matrix, Packed
from ..mlp import ActivationFunction, MlpMatrices, activation_function
from ..xla import matmul as xla_matmul
from . import product
from .mosaic import Comparison
from .panels import PANEL
from .product_trial import comparison, is_stack, random_mlp, random_tokens, token_counts

_TRIAL_INPUTS = 2048  # enough for the stages of shared memory to be used again
_ODD_TRIAL_UNITS = 15 * PANEL


def serves(*matrices: Matrix) -> bool:
    """One matrix, or an MLP's gate and up. cuBLAS multiplies by those that are not packed."""
    return isinstance(matrices[0], Packed | Fp8 | Fp4) and product.can_multiply(matrices)


@partial(jax.jit, static_argnames="interpret")
def packed_matmul(x: Array, matrix: Matrix, *, interpret: bool) -> Array:
    """`x [tokens, in]` by `matrix [out, in]`, in float32."""
    return _multiply(_whole_tiles(x), [matrix], None, interpret)[: len(x)]


@partial(jax.jit, static_argnames=("activation", "interpret"))
def packed_mlp(
    x: Array, matrices: MlpMatrices, activation: ActivationFunction, *, interpret: bool
) -> Array:
    """A gated MLP in two kernels, of which the first makes the hidden units."""
    hidden = _multiply(_whole_tiles(x), [matrices.gate, matrices.up], activation, interpret)
    return _multiply(hidden, [matrices.down], None, interpret)[: len(x)]


def _whole_tiles(x: Array) -> Array:
    padding = -len(x) % product.tile_size_for(len(x))
    return jnp.pad(x.astype(jnp.bfloat16), ((0, padding), (0, 0)))


def _multiply(
    x: Array, matrices: list[Matrix], activation: ActivationFunction | None, interpret: bool
) -> Array:
    tile_size = product.tile_size_for(len(x))
    plan = product.plan_for(matrices, len(x) // tile_size, tile_size, may_split=not activation)
    dtype = x.dtype if activation else jnp.float32
    with jax.named_scope("packed_matmul"):
        first, *others = product.multiply(
            x, matrices, plan, dtype=dtype, rows=len(x), activation=activation, interpret=interpret
        )
    # XLA fuses these additions into whatever reads them. A reduction would be a kernel.
    total: Array = sum(others, first)
    return total


def trial(spec: ModelSpec, dtype: str, *, interpret: bool) -> list[Comparison]:
    """An MLP, which has both kinds of product, in each of the model's packings and each tile."""
    width = min(spec.width, _TRIAL_INPUTS)
    if dtype != "bfloat16" or width % PANEL:
        return []
    part = spec.layers[0].feed_forward
    if isinstance(part, MlpAndExperts):
        part = part.mlp
    activation = activation_function(part.activation)
    reference = jax.jit(partial(xla_matmul.matmul, weight_first=True))
    comparisons = []
    for packing, units in _trial_units(spec).items():
        if not (packing.fits(width) and packing.fits(units)):
            continue
        matrices = random_mlp(width, units, packing)
        gate, up, down = matrices.gate, matrices.up, matrices.down
        if not serves(gate, up):
            continue
        for count in token_counts(width, interpret):
            x = random_tokens(count, width)
            ours = packed_mlp(x, matrices, activation, interpret=interpret)
            expected = reference(activation(reference(x, gate), reference(x, up)), down)
            comparisons.append(comparison(ours, expected))
    return comparisons


def _trial_units(spec: ModelSpec) -> dict[Packing, int]:
    """Rows of an odd number of panels are copied in other steps, which must be tried too."""
    units: dict[Packing, int] = {}
    for name, packing in spec.packings.items():
        if is_stack(spec, name):
            continue
        units.setdefault(packing, min(spec.width, _TRIAL_INPUTS // 2))
        if spec.weights[name].shape[-1] % (2 * PANEL) == PANEL:
            units[packing] = _ODD_TRIAL_UNITS
    return units
