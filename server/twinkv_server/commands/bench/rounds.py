"""Runs the rounds. Within each work the contestants alternate, and each round reverses them."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from twinkv_common.errors import StartupError

from ...model_files import ModelFiles
from ...runtime.model import Model
from ..client import Remote, ReplyError
from .contestants import Contestant
from .report import Cell, Row
from .trace import filler
from .works import WORKS, Client, Figure, Work

_BANDWIDTH_BLOCK = 2**28  # of 4-byte numbers: 1 GiB, which no processor's cache holds


class Rounds:
    """Collects each work's figures in `rows`. The main thread uses it."""

    def __init__(self, works: list[str], files: ModelFiles | None, reply_tokens: int) -> None:
        self._works = works
        self._files = files
        self._model = Model.load(files) if files else None
        self._reply_tokens = reply_tokens
        self.bandwidth = _memory_bandwidth()  # the best that was seen, first with no server running
        self.rows = {title: Row(unit) for name in works for title, unit in WORKS[name].rows.items()}

    def run(self, contestants: list[Contestant], rounds: int) -> None:
        order = [contestant for contestant in contestants if contestant.remote]
        clients = self._clients({one.name: one.remote for one in order if one.remote})
        for number in range(1, rounds + 1):
            self.bandwidth = max(self.bandwidth, _memory_bandwidth())
            for name in self._works:
                print(f"round {number} of {rounds}: {name}", file=sys.stderr)
                for contestant in order:
                    self._run_work(WORKS[name], contestant, clients[contestant.name])
                    if contestant.child:
                        contestant.child.wait_until_idle()
            order.reverse()

    def _clients(self, remotes: dict[str, Remote]) -> dict[str, Client]:
        stop_tokens: Iterable[int] = ()
        if self._model:
            count_tokens = _exact_counter(self._model)
            stop_tokens = self._model.stop_tokens
        else:
            first, *_ = remotes.values()
            count_tokens = _estimated_counter(first)
        return {
            name: Client(remote, count_tokens, self._reply_tokens, stop_tokens)
            for name, remote in remotes.items()
        }

    def _run_work(self, work: Work, contestant: Contestant, client: Client) -> None:
        cells = [self.rows[title].cells.setdefault(contestant.name, Cell()) for title in work.rows]
        try:
            figures = work.run(client)
        except ReplyError as error:
            for cell in cells:
                cell.failure = str(error)
            return
        for cell, figure in zip(cells, figures, strict=True):
            cell.values.append(figure.value)
            if figure.passes_per_second and self._files and contestant.is_on_this_cpu:
                cell.bytes_per_second.append(_bytes_per_second(figure, contestant, self._files))


def _exact_counter(model: Model) -> Callable[[str], int]:
    return lambda text: len(model.tokenizer.encode(text))


def _estimated_counter(remote: Remote) -> Callable[[str], int]:
    """With no tokenizer at hand, two short requests tell how the server counts."""
    client = Client(remote, count_tokens=len, reply_tokens=1)
    sample = filler(300, seed=0, count=len)
    try:
        short = client.send([{"role": "user", "content": "a"}], max_tokens=1)
        long = client.send([{"role": "user", "content": sample}], max_tokens=1)
    except ReplyError as error:
        raise StartupError(
            f"{remote.url} refused a short chat ({error}): check it, or give MODEL"
        ) from error
    sample_tokens = max(long.prompt_tokens - short.prompt_tokens, 1)

    def count_tokens(text: str) -> int:
        nearest = math.ceil(len(text) * sample_tokens / len(sample) - 0.5)
        return max(nearest, 1)

    return count_tokens


def _bytes_per_second(figure: Figure, contestant: Contestant, files: ModelFiles) -> float:
    """The least memory traffic that the figure implies."""
    itemsize = 4 if contestant.facts.get("dtype") == "float32" else 2
    weight_bytes: int = contestant.facts.get("weight_bytes") or files.spec.weight_bytes(itemsize)
    kv_bytes = figure.kv_tokens * files.spec.token_bytes(itemsize)
    return figure.passes_per_second * (weight_bytes + kv_bytes)


def _memory_bandwidth() -> float:
    """The bytes that all cores together read in a second."""
    threads = os.cpu_count() or 1
    block = np.ones((threads, _BANDWIDTH_BLOCK // threads), np.int32)
    best_seconds = math.inf
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            began = time.perf_counter()
            list(pool.map(np.max, block))
            best_seconds = min(best_seconds, time.perf_counter() - began)
    return float(block.nbytes / best_seconds)
