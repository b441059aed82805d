"""A mixture of experts, whose cost follows the experts that the tokens choose."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from twinkv_common.model.spec import Experts

from .kernels import Kernels
from .weights import Tensors


def mix(experts: Experts, kernels: Kernels, w: Tensors, given: Array) -> Array:
    """Tokens are sorted by expert into tiles of one size, and each tile reads one expert.

    `lax.ragged_dot` would multiply by every expert on a CPU, and reads no packed weights.
    """
    x = given.reshape(-1, given.shape[-1])
    odds, chosen = lax.top_k(
        jax.nn.softmax(kernels.matmul(x, w["mlp.gate.weight"])), experts.active
    )
    if experts.renormalised:
        odds /= odds.sum(-1, keepdims=True)
    wanted, pairs = chosen.reshape(-1), chosen.size
    size = 1 << (pairs // experts.count).bit_length() if pairs >= experts.count else 1
    tiles = min(pairs, (pairs + experts.count * (size - 1)) // size)

    counts = jnp.bincount(wanted, length=experts.count)
    padding = -counts % size
    order = jnp.argsort(wanted)
    slots = (jnp.arange(pairs) + (padding.cumsum() - padding)[wanted[order]])[jnp.argsort(order)]
    owners = jnp.zeros(tiles, jnp.int32).at[slots // size].set(wanted)
    sources = jnp.zeros(tiles * size, jnp.int32).at[slots].set(jnp.arange(pairs) // experts.active)

    def one_tile(tile: tuple[Array, Array]) -> Array:
        gate, up, down = (
            jax.tree.map(lambda part: part[tile[0]], w[f"mlp.switch_mlp.{name}_proj.weight"])
            for name in ("gate", "up", "down")
        )
        rows = x[tile[1]]
        return kernels.matmul(
            jax.nn.silu(kernels.matmul(rows, gate)) * kernels.matmul(rows, up), down
        )

    results = lax.map(
        one_tile, (owners, sources.reshape(tiles, size)), batch_size=kernels.tiles_at_once
    )
    outputs = results.reshape(tiles * size, -1)[slots].reshape(*odds.shape, -1)
    return jnp.reshape((outputs * odds[..., None]).sum(1), given.shape)
