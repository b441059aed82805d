"""States to and from the layout that both engines share."""

import mlx.core as mx
import numpy as np

from twinkv_common.engine import Arrays
from twinkv_common.model.sharding import Sharding

from .cache import KvBuffer, Recurrent
from .device import enqueue


def export_kv(kv: KvBuffer, tokens: range) -> dict[str, mx.array]:
    parts = mx.stack([array[0, :, tokens.start : tokens.stop] for array in kv.arrays])
    return {"kv": mx.unflatten(parts.swapaxes(1, 2), 0, (-1, 2))}


def restore_kv(kv: KvBuffer, given: np.ndarray) -> None:
    for layer, pair in enumerate(_to_device(given).swapaxes(2, 3)):
        kv.append(layer, pair[:1], pair[1:], kv.length)
    enqueue(kv.arrays)
    kv.length += given.shape[2]


def export_checkpoint(state: list[Recurrent], mtp: bool) -> dict[str, mx.array]:
    matrix, window = (mx.concatenate(list(p)) for p in zip(*state[: len(state) - mtp], strict=True))
    arrays = {"matrix": matrix.swapaxes(2, 3), "window": window}
    if mtp:
        arrays["hidden"] = state[-1].matrix[0, 0].astype(mx.float32)
    return arrays


def restore_checkpoint(arrays: Arrays, dtype: mx.Dtype) -> list[Recurrent]:
    layers = zip(arrays["matrix"].swapaxes(2, 3), arrays["window"], strict=True)
    state = [Recurrent(*(_to_device(part[None]) for part in layer)) for layer in layers]
    if "hidden" in arrays:
        state.append(Recurrent(_to_device(arrays["hidden"][None, None]).astype(dtype), mx.zeros(0)))
    enqueue(state)
    return state


def to_host(own: dict[str, mx.array], sharding: Sharding) -> Arrays:
    def whole(name: str, array: mx.array) -> np.ndarray:
        parts = mx.distributed.all_gather(array[None]) if sharding.tp_size > 1 else array[None]
        array = sharding.whole(name, list(parts), mx.concatenate)
        return np.array(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array, order="C")

    return {name: whole(name, array) for name, array in own.items()}


def _to_device(array: np.ndarray) -> mx.array:
    copy = mx.array(np.ascontiguousarray(array))
    return copy.view(mx.bfloat16) if array.dtype == np.uint16 else copy
