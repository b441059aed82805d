"""The chosen experts' MLPs, at a cost that follows the experts that the tokens choose.

A *pair* is a token and one of its experts. Pairs are sorted by expert into tiles of one size, and
each tile reads one expert. `lax.ragged_dot` would multiply by every expert on a CPU, and reads no
packed weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...weights.packed import Matrix, row_count, select
from ..mlp import ActivationFunction, MlpMatrices


class _Tiles(NamedTuple):
    experts: Array  # [tiles], the expert that each one reads
    tokens: Array  # [tiles, size], the token in each slot


def run_experts(
    x: Array,
    chosen: Array,
    stacks: MlpMatrices,
    activation: ActivationFunction,
    *,
    matmul: Callable[[Array, Matrix], Array],
    tiles_at_once: int | None,
) -> Array:
    """For `x [tokens, width]`, the output of each expert in `chosen [tokens, active]`."""
    tiles, slots = _sort_into_tiles(chosen, row_count(stacks.gate))

    def run_tile(tile: _Tiles) -> Array:
        inputs = x[tile.tokens]
        gate = matmul(inputs, select(stacks.gate, tile.experts))
        up = matmul(inputs, select(stacks.up, tile.experts))
        if stacks.biases:
            gate_bias, up_bias = stacks.biases
            gate, up = gate + gate_bias[tile.experts], up + up_bias[tile.experts]
        return matmul(activation(gate, up), select(stacks.down, tile.experts))

    by_tile: Array = lax.map(run_tile, tiles, batch_size=tiles_at_once)
    return by_tile.reshape(-1, x.shape[-1])[slots].reshape(*chosen.shape, -1)


def _sort_into_tiles(chosen: Array, expert_count: int) -> tuple[_Tiles, Array]:
    """The tiles, and each pair's slot, counted through all the tiles."""
    experts = chosen.reshape(-1)
    pairs = len(experts)
    size = 1 << (pairs // expert_count).bit_length()  # the power of two above an expert's mean load
    most_tiles = min(pairs, (pairs + expert_count * (size - 1)) // size)

    # Each expert's pairs are padded to whole tiles.
    padding = -jnp.bincount(experts, length=expert_count) % size
    padding_before = padding.cumsum() - padding
    order = jnp.argsort(experts)
    sorted_slots = jnp.arange(pairs) + padding_before[experts[order]]
    slots = sorted_slots[jnp.argsort(order)]

    pair_tokens = jnp.arange(pairs) // chosen.shape[1]
    tokens = jnp.zeros(most_tiles * size, jnp.int32).at[slots].set(pair_tokens)
    tiles = _Tiles(
        experts=jnp.zeros(most_tiles, jnp.int32).at[slots // size].set(experts),
        tokens=tokens.reshape(most_tiles, size),
    )
    return tiles, slots
