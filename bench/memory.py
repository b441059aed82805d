"""What grows in a server over 20,480 of the soak's requests: `python -m bench.memory`.

The engine is the tests' fake and the clients have a process of their own, so tracemalloc sees the
server alone. Each row is the KiB that one source file has allocated and that are still alive.
"""

import gc
import multiprocessing
import os
import tempfile
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from tests.support.models import HYBRID
from tests.support.serving import scripted
from tests.support.soak import converse
from twinkv_common.model.sizing import Limits, size_for

_ROUNDS = 5
_CLIENTS = 16
_REQUESTS = 256  # of each client in each round
_SHOWN_FILES = 15
_FLAGS = ("--ctx", 512, "--cache-memory", "1.2MiB", "--disk-cache", "8MiB")


def as_tight_for_the_fake(*arguments: Any, **keywords: Any) -> Limits:
    """The fake engine's token takes one byte, so it is given as many bytes as tokens would fit."""
    limits = size_for(*arguments, **keywords)
    return replace(limits, cache_bytes=limits.cache_tokens)


def run_clients(url: str, number: int) -> None:
    seeds = range(_CLIENTS * number, _CLIENTS * (number + 1))
    with ThreadPoolExecutor(_CLIENTS) as pool:
        list(pool.map(lambda seed: converse(url, seed, _REQUESTS), seeds))


def live_bytes() -> Counter[str]:
    gc.collect()
    by_file: Counter[str] = Counter()
    for entry in tracemalloc.take_snapshot().statistics("filename"):
        by_file["/".join(Path(entry.traceback[0].filename).parts[-2:])] += entry.size
    return by_file


def main() -> None:
    rounds = []
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, TWINKV_CACHE_DIR=folder),
        patch("twinkv_server.runtime.startup.size_for", as_tight_for_the_fake),
        multiprocessing.get_context("spawn").Pool(1) as clients,
        scripted(*_FLAGS, model=HYBRID) as server,
    ):
        tracemalloc.start()
        for number in range(_ROUNDS):
            clients.apply(run_clients, (server.url, number))
            rounds.append(live_bytes())
        counted = server.service.planner.ledger.nbytes
    requests = [_CLIENTS * _REQUESTS * number for number in range(1, _ROUNDS + 1)]
    print_row("after requests", requests)
    print_row("all", [one.total() >> 10 for one in rounds])
    for name, _ in (rounds[-1] - rounds[0]).most_common(_SHOWN_FILES):
        print_row(name, [one[name] >> 10 for one in rounds])
    print(f"The ledger counts {counted >> 10:,} KiB against its budget.")


def print_row(name: str, values: list[int]) -> None:
    print(f"{name:36}" + "".join(f"{value:9,}" for value in values))


if __name__ == "__main__":
    main()
