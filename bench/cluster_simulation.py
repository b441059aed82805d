"""A simulation of a cluster: `python -m bench.cluster_simulation [FOLDER]`.

The router, the schedulers and the prefix trees are the real ones, over engines that only count. The
traffic is a folder of traces, each used several times as a tenant of its own, or else is generated.
"""

import heapq
import random
import sys
from array import array
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import click

from bench.replica import Replica
from bench.trace_files import Request, Trace, read_traces
from bench.traffic import Totals, interleaved
from twinkv_common.scheduling.routing import Router

_LANES = 4
_AT_ONCE = 8  # conversations on each replica
_CONTEXT = 256_000
_CACHE_TOKENS = 640_000  # about what an H100 has left beside the 27B in 8 bits
_BLOCK_TOKENS = 64
# A model of how long a request holds its lane, which is all that the router sees of it.
_PREFILL_PER_SECOND = 10_000
_REPLY_SECONDS = 8


class Outcome(NamedTuple):
    totals: Totals
    most_requests: float  # of the busiest replica, over the mean
    most_tokens: float


def generated_traces(conversations: int) -> list[Trace]:
    """Conversations of 2 to 150 turns, most of them short, that only ever grow."""
    rng = random.Random(0)
    numbers = count(1)
    head_blocks = 200
    traces = []
    for number in range(conversations):
        blocks = array("i", (next(numbers) for _ in range(head_blocks)))
        seconds = 0.0
        requests = []
        for _ in range(min(int(2 * rng.paretovariate(1.3)), 150)):
            blocks = blocks + array("i", (next(numbers) for _ in range(rng.randint(4, 40))))
            seconds += _REPLY_SECONDS + rng.expovariate(1 / 20)
            requests.append(Request(seconds, blocks, head_blocks))
        traces.append(Trace(str(number), _BLOCK_TOKENS, requests, len(blocks) * _BLOCK_TOKENS))
    return traces


def simulate(traces: Sequence[Trace], replica_count: int, affinity: bool) -> Outcome:
    router = Router(replica_count, _LANES)
    replicas = [Replica(_CACHE_TOKENS, scale=_BLOCK_TOKENS) for _ in range(replica_count)]
    requests = [0] * replica_count
    running: list[tuple[float, int]] = []  # when each request ends, and where it was placed
    totals = Totals()
    for arrival in interleaved(traces, _AT_ONCE * replica_count):
        while running and running[0][0] <= arrival.seconds:
            router.done(heapq.heappop(running)[1])
        opening = arrival.request.blocks[: arrival.request.head_blocks + 1]
        placement = router.place(arrival.tenant.encode() + opening.tobytes())
        assert placement
        index = placement.replica if affinity else totals.requests % replica_count
        requests[index] += 1
        computed = replicas[index].serve(arrival)
        totals.add(arrival, computed)
        seconds = computed / _PREFILL_PER_SECOND + _REPLY_SECONDS
        heapq.heappush(running, (arrival.seconds + seconds, placement.replica))
    tokens = [replica.engine.computed for replica in replicas]
    return Outcome(totals, max(requests) / mean(requests), max(tokens) / mean(tokens))


@click.command(context_settings={"show_default": True})
@click.argument(
    "folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option("--replicas", default=8, type=click.IntRange(1))
@click.option("--conversations", default=500, type=click.IntRange(1))
def main(folder: Path | None, replicas: int, conversations: int) -> None:
    """Simulate the traces in FOLDER, or generated ones, under twinkv's router and round-robin."""
    if folder:
        found = [
            trace for trace in read_traces(folder, subagents=True) if trace.longest <= _CONTEXT
        ]
        if not found:
            raise click.UsageError(f"{folder} has no trace that fits {_CONTEXT} tokens")
        traces = [
            found[number % len(found)]._replace(name=str(number)) for number in range(conversations)
        ]
    else:
        traces = generated_traces(conversations)
    ratios = []
    for name, affinity in (("twinkv", True), ("round-robin", False)):
        outcome = simulate(traces, replicas, affinity)
        ratios.append(outcome.totals.ratio)
        print(
            f"{name}, simulated: {outcome.totals}; the busiest replica has"
            f" {outcome.most_requests:.2f} of the mean in requests and {outcome.most_tokens:.2f}"
            " in tokens",
            flush=True,
        )
    if ratios[0] > ratios[1]:
        sys.exit("round-robin computed less")


if __name__ == "__main__":
    main()
