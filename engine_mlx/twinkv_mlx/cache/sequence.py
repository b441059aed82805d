"""A sequence: the per-token state of one conversation, in one block or a few."""

from dataclasses import dataclass

import mlx.core as mx

from twinkv_common.model.tensors import StateKey

from .block import Run
from .layout import Parts, end_of


@dataclass(eq=False)
class KvBuffer:
    """Where a sequence's tokens are now. Only the device thread uses it.

    It can be read at any time, but written only after `KvStore.reallocate`.
    """

    parts: Parts
    length: int

    @property
    def capacity(self) -> int:
        return end_of(self.parts)

    def runs(self, positions: range) -> list[Run]:
        """These positions, block by block."""
        runs = []
        for block, stop in self.parts:
            own = range(max(positions.start, block.start), min(positions.stop, stop))
            if own:
                runs.append(Run(block, own))
        return runs

    def read(self, key: StateKey, positions: range) -> mx.array:
        return mx.concatenate([run.read(key) for run in self.runs(positions)], axis=2)

    def write(self, key: StateKey, position: int, tokens: mx.array) -> None:
        """Write at the sequence's end or past it, which no other sequence reads."""
        self.parts[-1].block.write(key, position, tokens)

    def written_array(self, key: StateKey) -> mx.array:
        return self.parts[-1].block.arrays[key]

    def written_arrays(self) -> list[mx.array]:
        return list(self.parts[-1].block.arrays.values())

    def last_writes(self) -> list[mx.array]:
        """Scalars that depend on the last layer's arrays.

        Computing them does the writes that nothing else reads, without holding the arrays.
        """
        arrays = self.parts[-1].block.arrays
        last_layer = max(key.layer for key in arrays)
        return [
            array[:1, :1, :1].sum(keepdims=True)
            for key, array in arrays.items()
            if key.layer == last_layer
        ]
