"""mlx-lm's caches to and from the host. Only the same copy of mlx-lm can read them back.

A piece of KV has `N.keys` and `N.values` for the Nth plain cache. A checkpoint has `fields`, the
attributes of each other cache as JSON, in which `{"array": NAME}` stands for another tensor.
NumPy has no bfloat16, so such a tensor goes as uint16, and its name ends in `:bfloat16`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import KVCache

from twinkv_common.engine import Arrays

LAYOUT_VERSION = 1  # Raise it with any change to the above, which orphans the saved states.

_BFLOAT16 = ":bfloat16"
_FIELDS = "fields"


def is_plain_data(cache: Any) -> bool:
    """Whether `export_states` can write all that this cache holds."""
    try:
        _described(list(vars(cache).values()), arrays={})
    except TypeError:
        return False
    return True


def export_kv(caches: Sequence[KVCache], tokens: range) -> Arrays:
    arrays = {}
    for index, cache in enumerate(caches):
        if cache.keys is not None:
            arrays[f"{index}.keys"] = cache.keys[:, :, tokens.start : tokens.stop]
            arrays[f"{index}.values"] = cache.values[:, :, tokens.start : tokens.stop]
    return _to_host(arrays)


def restore_kv(caches: Sequence[KVCache], exported: Arrays, tokens: range, capacity: int) -> None:
    """Append these tokens of the export."""
    arrays = _to_device(exported)
    for index, cache in enumerate(caches):
        if f"{index}.keys" not in arrays:
            continue
        keys = arrays[f"{index}.keys"][:, :, tokens.start : tokens.stop]
        values = arrays[f"{index}.values"][:, :, tokens.start : tokens.stop]
        # Left alone, the cache would grow by a copy of itself for every piece.
        cache.keys = _with_capacity(cache.keys, capacity, like=keys)
        cache.values = _with_capacity(cache.values, capacity, like=values)
        cache.update_and_fetch(keys, values)
    mx.eval([(cache.keys, cache.values) for cache in caches])


def export_states(caches: Sequence[Any]) -> Arrays:
    arrays: dict[str, mx.array] = {}
    fields = [
        {name: _described(value, arrays) for name, value in vars(cache).items()} for cache in caches
    ]
    return {_FIELDS: np.frombuffer(json.dumps(fields).encode(), np.uint8), **_to_host(arrays)}


def restore_states(caches: Sequence[Any], exported: Arrays) -> None:
    """Replace all that these caches hold."""
    arrays = _to_device(exported)
    for cache, fields in zip(caches, json.loads(exported[_FIELDS].tobytes()), strict=True):
        vars(cache).clear()
        vars(cache).update({name: _rebuilt(value, arrays) for name, value in fields.items()})


def _described(value: Any, arrays: dict[str, mx.array]) -> Any:
    """A value as JSON. Its arrays are added to `arrays`."""
    if isinstance(value, mx.array):
        name = str(len(arrays))
        arrays[name] = value
        return {"array": name}
    if type(value) is list:
        return [_described(item, arrays) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(f"{type(value).__name__} is not plain data")


def _rebuilt(value: Any, arrays: Mapping[str, mx.array]) -> Any:
    if isinstance(value, dict):
        return arrays[value["array"]]
    if isinstance(value, list):
        return [_rebuilt(item, arrays) for item in value]
    return value


def _with_capacity(buffer: mx.array | None, capacity: int, like: mx.array) -> mx.array:
    if buffer is None:
        buffer = like[:, :, :0]
    missing = capacity - buffer.shape[2]
    if missing <= 0:
        return buffer
    rows, heads, _, channels = like.shape
    return mx.concatenate([buffer, mx.zeros((rows, heads, missing, channels), like.dtype)], axis=2)


def _to_host(arrays: Mapping[str, mx.array]) -> dict[str, np.ndarray]:
    mx.eval(list(arrays.values()))
    exported = {}
    for name, array in arrays.items():
        if array.dtype == mx.bfloat16:
            exported[name + _BFLOAT16] = np.array(array.view(mx.uint16), order="C")
        else:
            exported[name] = np.array(array, order="C")
    return exported


def _to_device(exported: Arrays) -> dict[str, mx.array]:
    arrays = {}
    for name, array in exported.items():
        if name.endswith(_BFLOAT16):
            arrays[name.removesuffix(_BFLOAT16)] = mx.array(array).view(mx.bfloat16)
        else:
            arrays[name] = mx.array(array)
    return arrays
