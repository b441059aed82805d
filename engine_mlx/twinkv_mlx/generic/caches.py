"""Takes a model's caches apart into a sequence and a checkpoint, and joins them again."""

from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import CacheList, KVCache


def leaves(cache: Sequence[Any]) -> Iterator[Any]:
    for part in cache:
        if isinstance(part, CacheList):
            yield from leaves(part.caches)
        else:
            yield part


def kv_caches(cache: Sequence[Any]) -> list[KVCache]:
    return [leaf for leaf in leaves(cache) if type(leaf) is KVCache]


def state_caches(cache: Sequence[Any]) -> list[Any]:
    return [leaf for leaf in leaves(cache) if type(leaf) is not KVCache]


def assemble(template: Sequence[Any], kv: Iterator[KVCache], states: Iterator[Any]) -> list[Any]:
    """A cache shaped like the template, from what `kv_caches` and `state_caches` took apart."""
    cache = []
    for part in template:
        if isinstance(part, CacheList):
            cache.append(CacheList(*assemble(part.caches, kv, states)))
        elif type(part) is KVCache:
            cache.append(next(kv))
        else:
            cache.append(next(states))
    return cache


def arrays_in(tree: Any) -> dict[str, mx.array]:
    flat: Any = tree_flatten(tree)
    return {name: value for name, value in flat if isinstance(value, mx.array)}


def nbytes(cache: Any) -> int:
    return sum(array.nbytes for array in arrays_in(vars(cache)).values())
