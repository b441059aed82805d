"""States to and from the host, in the declared layout that both engines and the disk share."""

import mlx.core as mx
import numpy as np

from twinkv_common.engine import Arrays
from twinkv_common.model.sharding import Sharding

from ..device import enqueue
from ..parallel import Group
from .block import array_keys, heads_and_channels
from .sequence import KvBuffer
from .state import Tensors


class Transfer:
    """Joins the ranks' states into exports, and splits exports again. For the device thread."""

    def __init__(self, sharding: Sharding, group: Group) -> None:
        self._sharding = sharding
        self._group = group
        exports = sharding.local.exports.items()
        self._kv_exports = {name: each for name, each in exports if each.state.per_token}
        self._state_exports = {name: each for name, each in exports if not each.state.per_token}

    def export_kv(self, kv: KvBuffer, tokens: range) -> Arrays:
        arrays = {}
        for name, export in self._kv_exports.items():
            own = mx.stack([kv.read(key, tokens) for key in array_keys(export)])
            if export.state.packed:
                own = own.view(mx.uint8)
            arrays[name] = self._to_host(
                name, own.swapaxes(2, 3).reshape(export.shape(len(tokens)))
            )
        return arrays

    def restore_kv(self, kv: KvBuffer, arrays: Arrays, tokens: range) -> None:
        """Append these tokens of the export."""
        for name, export in self._kv_exports.items():
            keys = array_keys(export)
            members = len(export.members) // len(keys)
            own = self._own_part(name, arrays)
            own = own.reshape(len(keys), members, -1, *heads_and_channels(export.state))
            layers = own[:, :, tokens.start : tokens.stop]
            for key, layer in zip(keys, layers, strict=True):
                kv.write(key, kv.length, _to_device(layer.swapaxes(1, 2)))
        enqueue(kv.written_arrays())
        kv.length += len(tokens)

    def export_state(self, declared: Tensors) -> Arrays:
        arrays = {}
        for name, export in self._state_exports.items():
            own = mx.stack([declared[key] for key in export.members])
            arrays[name] = self._to_host(name, own.reshape(export.shape()))
        return arrays

    def restore_state(self, arrays: Arrays) -> Tensors:
        """This rank's tensors, in their declared layout."""
        tensors = {}
        for name, export in self._state_exports.items():
            own = self._own_part(name, arrays)
            for key, index in zip(export.members, np.ndindex(export.leading), strict=True):
                tensors[key] = _to_device(own[index])
        return tensors

    def _to_host(self, name: str, own: mx.array) -> np.ndarray:
        """The whole model's export, from each rank's own."""
        parts = list(self._group.all_gather(own[None]))
        whole = self._sharding.whole(name, parts, mx.concatenate)
        if whole.dtype == mx.bfloat16:
            whole = whole.view(mx.uint16)
        return np.array(whole, order="C")

    def _own_part(self, name: str, arrays: Arrays) -> np.ndarray:
        own: np.ndarray = self._sharding.part(name, arrays[name], self._group.rank, np.concatenate)
        return own


def _to_device(array: np.ndarray) -> mx.array:
    copy = mx.array(np.ascontiguousarray(array))
    if array.dtype == np.uint16:
        return copy.view(mx.bfloat16)
    if array.dtype == np.uint8:
        return copy.view(mx.uint32)
    return copy
