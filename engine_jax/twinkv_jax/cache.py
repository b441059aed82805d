"""The device arrays of the cache, and the donated operations that move data within them.

Checkpoints are stored in KV pages too, so one pool serves the whole byte budget in any mix.
The pools hold raw bits: XLA on a CPU would convert a whole bfloat16 pool in order to write to it.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from twinkv_common.model.spec import ModelSpec

from .mesh import program

PAGE = 64  # tokens


class KvPool(NamedTuple):
    keys: Array  # [pages, PAGE, kv_heads, head_dim]
    values: Array


class Slots(NamedTuple):
    """The live recurrent state of each lane."""

    matrix: Array  # [lanes, value_heads, key_dim, value_dim], float32
    window: Array  # [lanes, kernel - 1, conv_width], as bits


class Carry(NamedTuple):
    """Each lane's last hidden vector, which the MTP head pairs with the next token."""

    hidden: Array  # [lanes, width], float32


Live = Slots | Carry
Cache = list[KvPool | Live]  # one per layer; with an MTP head, then its pool and its carry


def to_bits(x: Array, like: Array) -> Array:
    return lax.bitcast_convert_type(x.astype(from_bits(like[:0]).dtype), like.dtype)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32 if bits.dtype.itemsize == 4 else jnp.bfloat16)


@program(static="spec pages lanes itemsize")
def empty_cache(spec: ModelSpec, pages: int, lanes: int, itemsize: int) -> Cache:
    bits = jnp.uint32 if itemsize == 4 else jnp.uint16

    def layer(recurrent: bool) -> KvPool | Live:
        if recurrent and (d := spec.delta):
            return Slots(
                jnp.zeros((lanes, d.value_heads, d.key_dim, d.value_dim), jnp.float32),
                jnp.zeros((lanes, d.kernel - 1, d.conv_width), bits),
            )
        shape = (pages, PAGE, spec.kv_heads, spec.head_dim)
        return KvPool(jnp.zeros(shape, bits), jnp.zeros(shape, bits))

    head = [layer(False), Carry(jnp.zeros((lanes, spec.width), jnp.float32))] if spec.mtp else []
    return [*map(layer, spec.recurrent_layers), *head]


@program(donate="pools")
def copy_page(pools: list[KvPool], source: Array, target: Array) -> list[KvPool]:
    copy = jax.jit(lambda part: part.at[target].set(part[source]))  # traced once for all layers
    return [KvPool(*map(copy, pool)) for pool in pools]


@program(donate="pools")
def save_lane(pools: list[KvPool], slots: list[Live], lane: Array, pages: Array) -> list[KvPool]:
    like = pools[0].keys
    flat = jnp.concatenate([part[lane].reshape(-1).view(like.dtype) for s in slots for part in s])
    shape = (len(pools), 2, len(pages), *like.shape[1:])
    spread = jnp.pad(flat, (0, math.prod(shape) - flat.size)).reshape(shape)
    return [
        KvPool(*(part.at[pages].set(data) for part, data in zip(pool, share, strict=True)))
        for pool, share in zip(pools, spread, strict=True)
    ]


def unpack_pages(pools: list[KvPool], like: list[Live], pages: Array) -> list[Live]:
    """The one lane's state that `save_lane` put there."""
    flat = jnp.concatenate([part[pages].reshape(-1) for pool in pools for part in pool])
    offset = 0

    def take(part: Array) -> Array:
        nonlocal offset
        start, offset = offset, offset + part.nbytes // len(part) // flat.dtype.itemsize
        return flat[start:offset].view(part.dtype).reshape(part.shape[1:])

    return [type(layer)(*map(take, layer)) for layer in like]


@program(donate="slots")
def restore_lane(pools: list[KvPool], slots: list[Live], lane: Array, pages: Array) -> list[Live]:
    saved = unpack_pages(pools, slots, pages)
    filled: list[Live] = jax.tree.map(lambda part, one: part.at[lane].set(one), slots, saved)
    return filled


@program(donate="slots")
def clear_lane(slots: list[Live], lane: Array) -> list[Live]:
    return [type(layer)(*(part.at[lane].set(0) for part in layer)) for layer in slots]
