"""Runs the rounds. Within each work the contestants alternate, and each round reverses them."""

import json
import math
import os
import platform
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict

import numpy as np

from twinkv_common.errors import StartupError

from ...model_files import SMALL_MODEL, ModelFiles, writing
from ...runtime.model import Model
from ..client import Remote, ReplyError
from .contestants import Contestant, enter
from .report import Cell, Results, Row, chart, table
from .trace import filler
from .works import WORKS, Client, Figure

_ONCE = {
    "first start": "s",
    "second start": "s",
    "compiles in requests": "",
    "weights": "MiB",
    "peak memory": "MiB",
    "peak over budget": "of it",
}


def bench(flags: Namespace) -> None:
    if not flags.url and not flags.twinkv:
        flags.twinkv = [""]
    names = flags.only.split(",") if flags.only else list(WORKS)
    if unknown := [name for name in names if name not in WORKS]:
        raise StartupError(f"{unknown[0]!r} is not a work: use {', '.join(WORKS)}")
    with writing(flags.out):
        flags.out.mkdir(parents=True, exist_ok=True)
    needs_model = flags.model or flags.twinkv or flags.peer
    files = ModelFiles.find(flags.model or SMALL_MODEL) if needs_model else None
    model = Model.load(files) if files else None
    ctx = max(WORKS[name].context for name in names) + flags.tokens + 256
    if files and (flags.twinkv or flags.peer):
        files.weights()  # a download is no part of a start
    rows = {row: Row(unit) for name in names for row, unit in WORKS[name].rows.items()}
    bandwidth = _memory_bandwidth()
    with ExitStack() as stack:
        contestants = enter(flags, files, ctx, stack)
        present = [(one, one.remote) for one in contestants if one.remote]
        count = (lambda t: len(model.tokenizer.encode(t))) if model else _estimate(present[0][1])
        for number in range(flags.rounds):
            bandwidth = max(bandwidth, _memory_bandwidth())
            for name in names:
                print(f"round {number + 1} of {flags.rounds}: {name}", file=sys.stderr)
                for one, remote in present[:: -1 if number % 2 else 1]:
                    client = Client(remote, count, flags.tokens, model.stop_tokens if model else ())
                    cells = [
                        rows[row].cells.setdefault(one.name, Cell()) for row in WORKS[name].rows
                    ]
                    try:
                        figures = WORKS[name].run(client)
                    except ReplyError as error:
                        figures = []
                        for cell in cells:
                            cell.failure = str(error)
                    for cell, figure in zip(cells, figures, strict=False):
                        cell.values.append(figure.value)
                        cell.bytes_per_second += _traffic(one, figure, files)
                    if one.child:
                        one.child.wait_until_idle()
    for name, unit in _ONCE.items():
        if found := {one.name: Cell([one.once[name]]) for one in contestants if name in one.once}:
            rows[name] = Row(unit, found)
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    subject = files.name if files else present[0][1].model
    absent = {one.name: one.absent for one in contestants}
    results = Results(subject, machine, bandwidth, flags.rounds, absent, rows)
    print(text := table(results))
    data = json.dumps(asdict(results), indent=1)
    with writing(flags.out):
        for suffix, content in (("md", text), ("json", data), ("svg", chart(results))):
            (flags.out / f"bench.{suffix}").write_text(content + "\n", "utf-8")
    print(f"wrote bench.md, bench.json and bench.svg in {flags.out}", file=sys.stderr)


def _estimate(remote: Remote) -> Callable[[str], int]:
    """With no tokenizer at hand, two short requests tell how the server counts."""
    client, sample = Client(remote, len, 1), filler(300, 0, len)
    try:
        few, many = (
            client.send([{"role": "user", "content": text}], 1).prompt_tokens
            for text in ("a", sample)
        )
    except ReplyError as error:
        raise StartupError(
            f"{remote.url} refused a short chat ({error}): check it, or give MODEL"
        ) from error
    return lambda text: math.ceil(len(text) * max(many - few, 1) / len(sample) - 0.5) or 1


def _traffic(one: Contestant, figure: Figure, files: ModelFiles | None) -> list[float]:
    """The bytes a second that the figure implies, where this machine's CPU read them."""
    if not (figure.passes and files and one.child and one.facts.get("device_kind", "cpu") == "cpu"):
        return []
    itemsize = 4 if one.facts.get("dtype") == "float32" else 2
    weights = one.facts.get("weight_bytes") or files.spec.weight_bytes(itemsize)
    return [figure.passes * (weights + figure.kv_tokens * files.spec.token_bytes(itemsize))]


def _memory_bandwidth() -> float:
    """Bytes a second, read by all cores together from a block that no cache holds."""
    threads = os.cpu_count() or 1
    block, best = np.ones((threads, 2**28 // threads), np.int32), math.inf
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            began = time.perf_counter()
            list(pool.map(np.max, block))
            best = min(best, time.perf_counter() - began)
    return float(block.nbytes / best)
