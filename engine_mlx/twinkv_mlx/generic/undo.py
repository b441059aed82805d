"""Takes back a chained row, whose forward pass has already changed mlx-lm's caches."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from mlx_lm.models.cache import KVCache, RotatingKVCache

from .caches import leaves


def is_written_in_place(cache: Any) -> bool:
    """MLX would copy such a cache's buffers at the next token, if anything else held them."""
    return type(cache) in (KVCache, RotatingKVCache)


class Undo:
    """Made before a forward pass over one token. Only the device thread uses it.

    A recurrence gets its old arrays back. KV only moves its end back, and so does a window: the
    token took the slot of the oldest one, which no token at its position or later can see.
    """

    def __init__(self, cache: Sequence[Any]) -> None:
        self._offsets = []
        self._copies = []
        for leaf in leaves(cache):
            if is_written_in_place(leaf):
                self._offsets.append((leaf, leaf.offset))
            else:
                self._copies.append((leaf, deepcopy(vars(leaf))))  # which shares the arrays' memory

    def apply(self) -> None:
        for leaf, offset in self._offsets:
            leaf.trim(leaf.offset - offset)
        for leaf, fields in self._copies:
            vars(leaf).clear()
            vars(leaf).update(fields)
