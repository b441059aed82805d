"""A mixture of experts, whose cost follows the experts that the tokens choose.

A *pair* is a token and one of its experts. Pairs are sorted by expert into tiles of one size, and
each tile reads one expert. `lax.ragged_dot` would multiply by every expert on a CPU, and reads no
packed weights.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from twinkv_common.model.layers import Experts

from ..kernels import Kernels
from ..weights.packed import Tensors, select
from . import mlp
from .linear import linear


class _Tiles(NamedTuple):
    experts: Array  # [tiles], the expert that each one reads
    tokens: Array  # [tiles, size], the token in each slot


def forward(spec: Experts, kernels: Kernels, weights: Tensors, x: Array) -> Array:
    output = _routed(spec, kernels, weights, x.reshape(-1, spec.width)).reshape(x.shape)
    if spec.shared:
        gate = jax.nn.sigmoid(linear(kernels, weights, f"{spec.name}.shared_expert_gate", x))
        output += gate * mlp.forward(spec.shared, kernels, weights, x)
    return output


def _routed(spec: Experts, kernels: Kernels, weights: Tensors, x: Array) -> Array:
    router_logits = linear(kernels, weights, f"{spec.name}.gate", x)
    probs, chosen = lax.top_k(jax.nn.softmax(router_logits), spec.active)
    if spec.renormalised:
        probs /= probs.sum(-1, keepdims=True)
    tiles, slots = _sort_into_tiles(spec, chosen.reshape(-1))

    def run_tile(tile: _Tiles) -> Array:
        def project(name: str, inputs: Array) -> Array:
            stacked = weights[f"{spec.name}.switch_mlp.{name}.weight"]
            return kernels.matmul(inputs, select(stacked, tile.experts))

        inputs = x[tile.tokens]
        gate = mlp.ACTIVATIONS[spec.activation](project("gate_proj", inputs))
        return project("down_proj", gate * project("up_proj", inputs))

    by_tile: Array = lax.map(run_tile, tiles, batch_size=kernels.expert_tiles_at_once)
    by_pair = by_tile.reshape(-1, spec.width)[slots].reshape(*probs.shape, spec.width)
    return (by_pair * probs[..., None]).sum(1)


def _sort_into_tiles(spec: Experts, experts: Array) -> tuple[_Tiles, Array]:
    """From each pair's expert: the tiles, and each pair's slot, counted through all the tiles."""
    pairs = len(experts)
    size = 1 << (pairs // spec.count).bit_length()  # the power of two above an expert's mean load
    most_tiles = min(pairs, (pairs + spec.count * (size - 1)) // size)

    # Each expert's pairs are padded to whole tiles.
    padding = -jnp.bincount(experts, length=spec.count) % size
    padding_before = padding.cumsum() - padding
    order = jnp.argsort(experts)
    sorted_slots = jnp.arange(pairs) + padding_before[experts[order]]
    slots = sorted_slots[jnp.argsort(order)]

    tokens = jnp.zeros(most_tiles * size, jnp.int32).at[slots].set(jnp.arange(pairs) // spec.active)
    tiles = _Tiles(
        experts=jnp.zeros(most_tiles, jnp.int32).at[slots // size].set(experts),
        tokens=tokens.reshape(most_tiles, size),
    )
    return tiles, slots
