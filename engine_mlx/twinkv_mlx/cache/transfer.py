"""States to and from the host, in the declared layout that both engines and the disk share."""

from collections.abc import Mapping

import mlx.core as mx
import numpy as np

from twinkv_common.engine import Arrays
from twinkv_common.model.sharding import Sharding
from twinkv_common.model.tensors import Export, StateKey

from ..device import enqueue
from ..parallel import Group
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
        tensors = {key: kv.read(key, tokens)[0].swapaxes(0, 1) for key in kv.arrays}
        return self._to_host(self._kv_exports, tensors)

    def restore_kv(self, kv: KvBuffer, arrays: Arrays, tokens: range) -> None:
        """Append these tokens of the export."""
        for key, array in self._split(self._kv_exports, arrays).items():
            wanted = _to_device(array[tokens.start : tokens.stop])
            kv.write(key, kv.length, wanted.swapaxes(0, 1)[None])
        enqueue(list(kv.arrays.values()))
        kv.length += len(tokens)

    def export_state(self, declared: Tensors) -> Arrays:
        return self._to_host(self._state_exports, declared)

    def restore_state(self, arrays: Arrays) -> Tensors:
        """This rank's tensors, in their declared layout."""
        parts = self._split(self._state_exports, arrays)
        return {key: _to_device(array) for key, array in parts.items()}

    def _to_host(self, exports: Mapping[str, Export], tensors: Tensors) -> Arrays:
        arrays = {}
        for name, export in exports.items():
            stacked = mx.stack([tensors[key] for key in export.members])
            own = stacked.reshape(*export.leading, *stacked.shape[1:])
            parts = list(self._group.all_gather(own[None]))
            whole = self._sharding.whole(name, parts, mx.concatenate)
            if whole.dtype == mx.bfloat16:
                whole = whole.view(mx.uint16)
            arrays[name] = np.array(whole, order="C")
        return arrays

    def _split(self, exports: Mapping[str, Export], arrays: Arrays) -> dict[StateKey, np.ndarray]:
        """This rank's part of each member of the exports, still on the host."""
        members: dict[StateKey, np.ndarray] = {}
        for name, export in exports.items():
            own = self._sharding.part(name, arrays[name], self._group.rank, np.concatenate)
            for key, index in zip(export.members, np.ndindex(export.leading), strict=True):
                members[key] = own[index]
        return members


def _to_device(array: np.ndarray) -> mx.array:
    copy = mx.array(np.ascontiguousarray(array))
    if array.dtype == np.uint16:
        return copy.view(mx.bfloat16)
    return copy
