"""States to and from the layout that the engines and the disk share: `ModelSpec.exports`."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from twinkv_common.engine import EXPORT_TOKENS, Arrays
from twinkv_common.model.spec import ModelSpec
from twinkv_common.model.tensors import Export

from ..mesh import program
from .pages import Allocation, Pages, slots_of
from .store import Cache, States, read_checkpoint


def export_kv(cache: Cache, pages: Pages, tokens: range) -> Arrays:
    slots = _padded_slots(pages, tokens, padding_page=0)
    stacked = cache.mesh.run(_gather_tokens, cache.pools, slots, spec=cache.spec)
    arrays = {}
    for name, array in stacked.items():
        real_tokens = _token_index(cache.spec.exports[name], range(len(tokens)))
        arrays[name] = np.ascontiguousarray(_to_host(cache, name, array)[real_tokens])
    return arrays


def append_kv(cache: Cache, sequence: Allocation, arrays: Arrays, tokens: range) -> None:
    """Append these tokens of an export to a sequence."""
    placed = {}
    for name, export in _exports(cache.spec, per_token=True).items():
        array = arrays[name][_token_index(export, tokens)]
        if len(tokens) < EXPORT_TOKENS:
            padding = [(0, 0)] * array.ndim
            padding[len(export.leading)] = (0, EXPORT_TOKENS - len(tokens))
            array = np.pad(array, padding)
        placed[name] = _to_device(cache, name, array)
    positions = range(sequence.length, sequence.length + len(tokens))
    # A write past the last page is dropped.
    slots = _padded_slots(sequence.pages, positions, padding_page=cache.pages)
    cache.update(cache.mesh.run(_scatter_tokens, cache.pools, slots, placed, spec=cache.spec))
    sequence.length += len(tokens)


def export_checkpoint(cache: Cache, pages: Pages) -> Arrays:
    stacked = cache.mesh.run(
        _gather_checkpoint, cache.pools, cache.lane_states, pages, spec=cache.spec
    )
    return {name: _to_host(cache, name, array) for name, array in stacked.items()}


def restore_checkpoint(cache: Cache, lane: int, arrays: Arrays) -> None:
    names = _exports(cache.spec, per_token=False)
    placed = {name: _to_device(cache, name, arrays[name]) for name in names}
    cache.update(
        cache.mesh.run(_fill_lane, cache.lane_states, np.int32(lane), placed, spec=cache.spec)
    )


def _exports(spec: ModelSpec, per_token: bool) -> dict[str, Export]:
    return {
        name: export for name, export in spec.exports.items() if export.state.per_token == per_token
    }


def _token_index(export: Export, tokens: range) -> tuple[slice, ...]:
    every_layer = [slice(None)] * len(export.leading)
    return (*every_layer, slice(tokens.start, tokens.stop))


def _padded_slots(pages: Pages, tokens: range, padding_page: int) -> np.ndarray:
    """`slots_of`, padded to `EXPORT_TOKENS` so that one program serves every length."""
    slots = np.full((2, EXPORT_TOKENS), [[padding_page], [0]], np.int32)
    slots[:, : len(tokens)] = slots_of(pages, np.arange(tokens.start, tokens.stop))
    return slots


def _to_host(cache: Cache, name: str, array: Array) -> np.ndarray:
    """The whole model's tensor, from the ranks' parts. Only bfloat16 is exported as bits."""
    whole = np.asarray(cache.sharding.whole(name, cache.mesh.fetch_parts(array), np.concatenate))
    if whole.dtype == np.uint32:
        return whole.view(np.float32)
    return whole


def _to_device(cache: Cache, name: str, array: np.ndarray) -> Array:
    if array.dtype == np.float32 and not cache.spec.exports[name].state.float32:
        array = array.view(np.uint32)
    placed: Array = cache.mesh.place(
        lambda rank: cache.sharding.part(name, array, rank, np.concatenate)
    )
    return placed


@program()
def _gather_tokens(pools: States, slots: Array, *, spec: ModelSpec) -> dict[str, Array]:
    gather = jax.jit(lambda pool: pool[*slots])  # traced once for all layers
    tokens = {key: gather(pool) for key, pool in pools.items()}
    return _stack(tokens, _exports(spec, per_token=True))


@program(donate="pools")
def _scatter_tokens(
    pools: States, slots: Array, arrays: dict[str, Array], *, spec: ModelSpec
) -> States:
    scatter = jax.jit(lambda pool, tokens: pool.at[*slots].set(tokens, mode="drop"))
    tokens = _unstack(arrays, spec.exports)
    return {key: scatter(pool, tokens[key]) for key, pool in pools.items()}


@program()
def _gather_checkpoint(
    pools: States, lane_states: States, pages: Array, *, spec: ModelSpec
) -> dict[str, Array]:
    return _stack(read_checkpoint(pools, lane_states, pages), _exports(spec, per_token=False))


@program(donate="lane_states")
def _fill_lane(
    lane_states: States, lane: Array, arrays: dict[str, Array], *, spec: ModelSpec
) -> States:
    checkpoint = _unstack(arrays, spec.exports)
    return {key: state.at[lane].set(checkpoint[key]) for key, state in lane_states.items()}


def _stack(states: States, exports: Mapping[str, Export]) -> dict[str, Array]:
    arrays = {}
    for name, export in exports.items():
        members = jnp.stack([states[key] for key in export.members])
        arrays[name] = members.reshape(*export.leading, *members.shape[1:])
    return arrays


def _unstack(arrays: dict[str, Array], exports: Mapping[str, Export]) -> States:
    states: States = {}
    for name, array in arrays.items():
        export = exports[name]
        members = array.reshape(len(export.members), *array.shape[len(export.leading) :])
        states.update(zip(export.members, members, strict=True))
    return states
