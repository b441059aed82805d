"""States to and from the layout that both engines share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from twinkv_common.engine import EXPORT_TOKENS, Arrays

from .cache import PAGE, Carry, KvPool, Live, Slots, unpack_pages
from .graph import Graph
from .mesh import program


def export_kv(graph: Graph, pages: list[int], tokens: range) -> Arrays:
    kv = graph.mesh.collect("kv", graph.mesh.run(_gather, graph.pools, _slots(pages, tokens, 0)))
    return {"kv": _shared_form(np.ascontiguousarray(kv[:, :, : len(tokens)]))}


def restore_kv(graph: Graph, pages: list[int], start: int, kv: np.ndarray) -> None:
    pools = graph.pools
    count, bits = kv.shape[2], kv.view(pools[0].keys.dtype)
    if count < EXPORT_TOKENS:
        bits = np.pad(bits, [(0, 0), (0, 0), (0, EXPORT_TOKENS - count), (0, 0), (0, 0)])
    slots = _slots(pages, range(start, start + count), len(pools[0].keys))
    graph.update(_scatter, pools, slots, graph.mesh.deal("kv", bits))


def export_checkpoint(graph: Graph, pages: list[int]) -> Arrays:
    stacked = graph.mesh.run(_stack, graph.pools, graph.live, np.array(pages, np.int32))
    return {name: _shared_form(graph.mesh.collect(name, part)) for name, part in stacked.items()}


def restore_checkpoint(graph: Graph, lane: int, arrays: Arrays) -> None:
    dealt = {name: graph.mesh.deal(name, array) for name, array in arrays.items()}
    graph.update(_fill, graph.live, np.int32(lane), dealt)


@program(donate="live")
def _fill(live: list[Live], lane: Array, arrays: Arrays) -> list[Live]:
    def fill(n: int, layer: Live) -> Live:
        if isinstance(layer, Carry):
            return Carry(layer.hidden.at[lane].set(arrays["hidden"]))
        window = arrays["window"][n].view(layer.window.dtype)
        return Slots(
            layer.matrix.at[lane].set(arrays["matrix"][n]), layer.window.at[lane].set(window)
        )

    return [fill(n, layer) for n, layer in enumerate(live)]


def _shared_form(array: np.ndarray) -> np.ndarray:
    return array.view(np.float32) if array.dtype == np.uint32 else array


def _slots(pages: list[int], tokens: range, padding: int) -> np.ndarray:
    """`[2, EXPORT_TOKENS]` pages and offsets, so that one program serves every length."""
    slots, at = np.full((2, EXPORT_TOKENS), [[padding], [0]], np.int32), np.array(tokens)
    slots[:, : len(tokens)] = np.array(pages)[at // PAGE], at % PAGE
    return slots


@program()
def _gather(pools: list[KvPool], slots: Array) -> Array:
    take = jax.jit(lambda part: part[*slots])  # traced once for all layers
    return jnp.stack([jnp.stack(list(map(take, pool))) for pool in pools])


@program(donate="pools")
def _scatter(pools: list[KvPool], slots: Array, kv: Array) -> list[KvPool]:
    put = jax.jit(lambda part, new: part.at[*slots].set(new, mode="drop"))
    return [KvPool(*map(put, pool, new)) for pool, new in zip(pools, kv, strict=True)]


@program()
def _stack(pools: list[KvPool], live: list[Live], pages: Array) -> dict[str, Array]:
    layers = unpack_pages(pools, live, pages)
    slots = [layer for layer in layers if isinstance(layer, Slots)]
    carried = {"hidden": layers[-1].hidden} if isinstance(layers[-1], Carry) else {}
    matrix, window = (jnp.stack(parts) for parts in zip(*slots, strict=True))
    return {"matrix": matrix, "window": window, **carried}
