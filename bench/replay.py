"""Real agent traffic through the real cache policy: `python -m bench.replay FOLDER`.

The figures are counted, not timed. *Plain LRU* places the same checkpoints and has the same disk
tier, but evicts by last use alone.
"""

import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import click

from bench.replica import CHECKPOINT_TOKENS, Ranking, Replica, disk_tier
from bench.trace_files import Trace, read_traces
from bench.traffic import Arrival, Totals, arrivals, interleaved
from twinkv_common.cache.eviction import CURRENT, Rank, rank_by_role
from twinkv_common.cache.nodes import Node

_IDLE_SECONDS = 20  # a gap between requests that leaves time for a reply and then a save
_AT_ONCE = 8


class Setup(NamedTuple):
    at_once: int
    cache_tokens: int
    disk_tokens: int  # 0 is no disk tier
    scale: int = 1


def rank_by_last_use(node: Node) -> Rank:
    return Rank(CURRENT, node.last_used)


def measure(traces: Sequence[Trace], setup: Setup, rank: Ranking) -> Totals:
    """One at a time, each trace starts on an empty cache."""
    if setup.at_once == 1:
        streams = [list(arrivals(trace)) for trace in traces]
    else:
        streams = [interleaved(traces, setup.at_once)]
    totals = Totals()
    for stream in streams:
        if not setup.disk_tokens:
            _replay(stream, Replica(setup.cache_tokens, scale=setup.scale, rank=rank), totals)
            continue
        with tempfile.TemporaryDirectory() as root:
            disk = disk_tier(Path(root), setup.disk_tokens, setup.scale)
            with closing(disk.folder):
                replica = Replica(setup.cache_tokens, scale=setup.scale, disk=disk, rank=rank)
                _replay(stream, replica, totals)
    return totals


def _replay(stream: Sequence[Arrival], replica: Replica, totals: Totals) -> None:
    previous = 0.0
    for arrival in stream:
        if arrival.seconds - previous >= _IDLE_SECONDS:
            replica.save_while_idle()
        previous = arrival.seconds
        totals.add(arrival, replica.serve(arrival))


@click.command(context_settings={"show_default": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--ctx", default=256_000, help="Traces with a longer request are left out.")
@click.option("--cache", default=320_000, help="The memory cache, in tokens of KV.")
@click.option("--disk", default=640_000, help="The disk quota, in tokens of KV.")
@click.option(
    "--scale",
    default=16,
    type=click.Choice([1, 4, 16, 64]),
    help="So many tokens are replayed as one, for speed.",
)
@click.option("--traces", "most", type=int, help="Replay only the first so many.")
@click.option("--subagents", is_flag=True, help="Replay the subagents' requests too.")
def main(
    folder: Path, ctx: int, cache: int, disk: int, scale: int, most: int | None, subagents: bool
) -> None:
    """Replay the traces in FOLDER: JSON files in kv-cache-tester's format, or archives of them."""
    if cache < ctx + 2 * CHECKPOINT_TOKENS:
        raise click.UsageError("--cache must hold --ctx and two checkpoints")
    traces = [trace for trace in read_traces(folder, subagents) if trace.longest <= ctx][:most]
    if not traces:
        raise click.UsageError(f"{folder} has no trace that fits {ctx} tokens")
    print(f"{len(traces)} traces; tokens computed, counted")
    is_behind = False
    for at_once in (1, _AT_ONCE):
        for disk_tokens in (0, disk):
            setup = Setup(at_once, cache, disk_tokens, scale)
            print(f"{at_once} at a time, {'with' if disk_tokens else 'without'} the disk tier")
            ours = measure(traces, setup, rank_by_role)
            print(f"  twinkv: {ours}", flush=True)
            plain = measure(traces, setup, rank_by_last_use)
            print(f"  plain LRU: {plain}", flush=True)
            if at_once > 1 and ours.computed > plain.computed:
                is_behind = True
    print(f"the ideal computes {ours.ideal / ours.sent:.2%} of what is sent")
    if is_behind:
        sys.exit("in a tight budget, plain LRU computed less")


if __name__ == "__main__":
    main()
