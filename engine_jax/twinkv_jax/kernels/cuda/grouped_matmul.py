"""The chosen experts' MLPs, with each expert read in place.

A *pair* is a token and one of its experts. Each pair gets a *slot*, which is a row of the products,
and an expert's slots are consecutive. A *tile* is a run of one expert's slots. The routing compares
all with all, since XLA makes one kernel of that and several of a sort or a running sum.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from twinkv_common.model.sizing import round_up
from twinkv_common.model.spec import ModelSpec

from ...weights.packed import Matrix, row_count
from ..mlp import ActivationFunction, MlpMatrices, activation_function
from ..xla import experts as xla_experts
from ..xla import matmul as xla_matmul
from . import product
from .mosaic import Comparison
from .panels import PANEL
from .product import ALIGNMENT, Tiles
from .product_trial import (
    comparison,
    is_stack,
    random_biases,
    random_mlp,
    random_tokens,
    token_counts,
)

_TRIAL_EXPERTS = 4


class _Routing(NamedTuple):
    inputs: Array  # [rows, width], which the tiles' sources point into
    tiles: Tiles
    tile_size: int
    slots: Array  # [pairs]
    slot_count: int


def serves(stacks: MlpMatrices) -> bool:
    return product.can_multiply([stacks.gate, stacks.up]) and product.can_multiply([stacks.down])


@partial(jax.jit, static_argnames=("activation", "interpret"))
def run_experts(
    x: Array, chosen: Array, stacks: MlpMatrices, activation: ActivationFunction, *, interpret: bool
) -> Array:
    """For `x [tokens, width]`, the output of each expert in `chosen [tokens, active]`."""
    x = x.astype(jnp.bfloat16)
    if len(x) <= ALIGNMENT:
        routing = _route_together(x, chosen)
    else:
        routing = _route_by_expert(x, chosen, row_count(stacks.gate))

    def multiply(
        inputs: Array,
        matrices: list[Matrix],
        tiles: Tiles,
        activation: ActivationFunction | None = None,
        biases: Sequence[Array] = (),
    ) -> Array:
        plan = product.plan_for(matrices, len(tiles.experts), routing.tile_size, may_split=False)
        with jax.named_scope("grouped_matmul"):
            return product.multiply(
                inputs,
                matrices,
                plan,
                dtype=x.dtype,
                rows=routing.slot_count,
                activation=activation,
                tiles=tiles,
                biases=biases,
                interpret=interpret,
            )[0]

    tiles = routing.tiles
    hidden = multiply(
        routing.inputs, [stacks.gate, stacks.up], tiles, activation, stacks.biases or ()
    )
    outputs = multiply(hidden, [stacks.down], tiles._replace(sources=tiles.targets))
    return outputs[routing.slots].reshape(*chosen.shape, -1)


def _route_together(x: Array, chosen: Array) -> _Routing:
    """The tokens fit in the narrowest tile, so each chosen expert may as well take them all."""
    tokens, active = chosen.shape
    experts = chosen.reshape(-1)
    pairs = jnp.arange(len(experts))
    # The tile of the first pair that chose an expert serves the later ones too.
    first = jnp.where(experts[:, None] == experts, pairs, len(pairs)).min(-1)
    tiles = Tiles(
        experts=experts,
        sources=jnp.asarray(np.zeros(len(pairs), np.int32)),
        targets=jnp.asarray(np.arange(len(pairs), dtype=np.int32) * ALIGNMENT),
        counts=jnp.where(first == pairs, tokens, 0),
    )
    return _Routing(
        inputs=jnp.pad(x, ((0, ALIGNMENT - tokens), (0, 0))),
        tiles=tiles,
        tile_size=ALIGNMENT,
        slots=first * ALIGNMENT + pairs // active,
        slot_count=len(pairs) * ALIGNMENT,
    )


def _route_by_expert(x: Array, chosen: Array, expert_count: int) -> _Routing:
    experts = chosen.reshape(-1)
    pair_count = len(experts)
    # With room for twice the mean load, few experts need a second tile.
    tile_size = product.tile_size_for(2 * pair_count / expert_count)
    most_chosen = min(pair_count, expert_count)
    most_tiles = (pair_count + most_chosen * (tile_size - 1)) // tile_size
    most_slots = round_up(pair_count + most_chosen * (ALIGNMENT - 1), ALIGNMENT)
    slot_count = most_slots + tile_size - ALIGNMENT  # the last tile is read whole

    loads = (jnp.arange(expert_count)[:, None] == experts).sum(-1)
    first_slots = _sums_before(-(-loads // ALIGNMENT) * ALIGNMENT)
    first_tiles = _sums_before(-(-loads // tile_size))

    pairs = jnp.arange(pair_count)
    places = ((experts[:, None] == experts) & (pairs[:, None] > pairs)).sum(-1)
    slots = first_slots[experts] + places
    slot_tokens = jnp.zeros(slot_count, jnp.int32).at[slots].set(pairs // chosen.shape[1])

    # The spare tiles go to the last expert, and lie past the end of its load.
    tile_numbers = jnp.arange(most_tiles)
    tile_experts = (tile_numbers[:, None] >= first_tiles).sum(-1) - 1
    offsets = (tile_numbers - first_tiles[tile_experts]) * tile_size
    starts = first_slots[tile_experts] + offsets
    counts = jnp.clip(loads[tile_experts] - offsets, 0, tile_size)
    return _Routing(
        inputs=x[slot_tokens],
        tiles=Tiles(experts=tile_experts, sources=starts, targets=starts, counts=counts),
        tile_size=tile_size,
        slots=slots,
        slot_count=slot_count,
    )


def _sums_before(values: Array) -> Array:
    return jnp.where(jnp.tri(len(values), k=-1, dtype=bool), values, 0).sum(-1)


def trial(spec: ModelSpec, dtype: str, *, interpret: bool) -> list[Comparison]:
    """A few of the model's experts, with both routings and in each size of tile."""
    experts = spec.layers[-1].experts
    if dtype != "bfloat16" or not experts:
        return []
    if experts.width % PANEL or experts.units % PANEL:
        return []
    activation = activation_function(experts.activation)
    matmul = partial(xla_matmul.matmul, weight_first=True)
    reference = jax.jit(
        partial(xla_experts.run_experts, activation=activation, matmul=matmul, tiles_at_once=None)
    )
    packings = [spec.packings.get(name) for name in spec.weights if is_stack(spec, name)]
    comparisons = []
    for packing in dict.fromkeys(packings):
        if packing and not (packing.fits(experts.width) and packing.fits(experts.units)):
            continue
        stacks = random_mlp(experts.width, experts.units, packing, stack=(_TRIAL_EXPERTS,))
        if not serves(stacks):
            continue
        if experts.bias:
            stacks = stacks._replace(biases=random_biases(_TRIAL_EXPERTS, experts.units))
        for count in token_counts(experts.width, interpret):
            x = random_tokens(count, experts.width)
            scores = np.random.default_rng(count).random((len(x), _TRIAL_EXPERTS))
            chosen = jnp.asarray(scores.argsort()[:, : _TRIAL_EXPERTS // 2], jnp.int32)
            ours = run_experts(x, chosen, stacks, activation, interpret=interpret)
            comparisons.append(comparison(ours, reference(x, chosen, stacks)))
    return comparisons
