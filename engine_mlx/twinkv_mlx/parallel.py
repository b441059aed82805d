"""The collectives of tensor parallelism, which do nothing when there is one rank."""

from typing import NamedTuple

import mlx.core as mx


class Group(NamedTuple):
    """This process's place among the ranks. All of them must make the same calls in turn."""

    rank: int
    tp_size: int

    @staticmethod
    def of(tp_size: int) -> "Group":
        if tp_size == 1:
            return Group(rank=0, tp_size=1)
        return Group(rank=mx.distributed.init().rank(), tp_size=tp_size)

    def all_reduce(self, x: mx.array) -> mx.array:
        if self.tp_size == 1:
            return x
        return mx.distributed.all_sum(x)

    def all_gather(self, x: mx.array) -> mx.array:
        """Every rank's array, joined along the first axis."""
        if self.tp_size == 1:
            return x
        return mx.distributed.all_gather(x)
