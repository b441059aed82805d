"""Traces as a stream of requests, and what serving them costs over the ideal.

The *ideal* is a prefix cache that never evicts, and can resume at any block.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bench.trace_files import Request, Trace

_FAR_BEYOND = 10_000  # tokens over the ideal, in one request


class Arrival(NamedTuple):
    seconds: float
    tenant: str
    request: Request
    block_tokens: int
    ideal: int  # the tokens that no earlier request of its trace began with


@dataclass
class Totals:
    requests: int = 0
    sent: int = 0
    ideal: int = 0
    computed: int = 0
    far_beyond: int = 0  # requests

    @property
    def ratio(self) -> float:
        return self.computed / self.ideal

    def add(self, arrival: Arrival, computed: int) -> None:
        self.requests += 1
        self.sent += len(arrival.request.blocks) * arrival.block_tokens
        self.ideal += arrival.ideal
        self.computed += computed
        if computed - arrival.ideal > _FAR_BEYOND:
            self.far_beyond += 1

    def __str__(self) -> str:
        return (
            f"{self.ratio:.3f} of the ideal, and {self.far_beyond:,} of {self.requests:,} requests"
            f" over {_FAR_BEYOND:,} tokens beyond it"
        )


def arrivals(trace: Trace, start: float = 0) -> Iterator[Arrival]:
    seen: dict[tuple[int, int], int] = {}  # a trie: from a prefix and a block to the longer prefix
    for request in trace.requests:
        known = len(seen)
        prefix = -1
        for block in request.blocks:
            prefix = seen.setdefault((prefix, block), len(seen))
        ideal = (len(seen) - known) * trace.block_tokens
        yield Arrival(start + request.seconds, trace.name, request, trace.block_tokens, ideal)


def interleaved(traces: Sequence[Trace], at_once: int) -> list[Arrival]:
    """So many traces run side by side, and when one ends the next begins."""
    free_at = [0.0] * at_once
    merged: list[Arrival] = []
    for trace in traces:
        merged += arrivals(trace, start=heapq.heappop(free_at))
        heapq.heappush(free_at, merged[-1].seconds)
    return sorted(merged, key=lambda arrival: arrival.seconds)
