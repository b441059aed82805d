"""Finds the model, starts the contestants, runs the rounds and writes the results."""

import json
import os
import platform
import sys
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from twinkv_common.errors import StartupError

from ...flags.parsing import command
from ...model_files import SMALL_MODEL, ModelFiles, writing
from ...runtime.config_only import find_files
from .chart import chart
from .contestants import Contestant, start_contestants
from .options import BENCH_FLAGS, BenchOptions
from .report import Cell, Results, Row, table
from .rounds import Rounds
from .works import WORKS

_SPARE_TOKENS = 256  # of context, for the chat template
# The figures that a contestant has once, in place of once in each round.
_ONCE_UNITS = {
    "first start": "s",
    "second start": "s",
    "compiles in requests": "",
    "weights": "MiB",
    "peak memory": "MiB",
    "peak over budget": "of it",
}


@command(*BENCH_FLAGS, epilog="MODEL is a Hub id or a folder (default: SmolLM2).")
def bench(**flags: Any) -> None:
    """Measure servers against each other."""
    options = BenchOptions(**flags)
    if not options.url and not options.twinkv:
        options = replace(options, twinkv=("",))
    works = _chosen_works(options.only)
    with writing(options.out):
        options.out.mkdir(parents=True, exist_ok=True)
    results = _measure(options, works)
    text = table(results)
    print(text)
    _save(results, text, options.out)


def _chosen_works(only: str | None) -> list[str]:
    if not only:
        return list(WORKS)
    names = [name.strip().lower() for name in only.split(",")]
    for name in names:
        if name not in WORKS:
            raise StartupError(f"{name!r} is not a work: use {', '.join(WORKS)}")
    return names


def _measure(options: BenchOptions, works: list[str]) -> Results:
    starts_servers = bool(options.twinkv or options.peer)
    files = None
    if options.model or starts_servers:
        files = find_files(options.model or SMALL_MODEL, options.has_only_random_weights)
    rounds = Rounds(works, files, reply_tokens=options.tokens)
    if files and starts_servers:
        files.weights()  # a download is no part of a start
    ctx = max(WORKS[name].context for name in works) + options.tokens + _SPARE_TOKENS
    with ExitStack() as stack:
        contestants = start_contestants(options, files, ctx, stack)
        rounds.run(contestants, options.rounds)
        for contestant in contestants:
            contestant.finish()
    return Results(
        model=_model_name(files, contestants),
        machine=f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        bandwidth=rounds.bandwidth,
        rounds=options.rounds,
        contestants={contestant.name: contestant.why_absent for contestant in contestants},
        rows=rounds.rows | _once_rows(contestants),
    )


def _model_name(files: ModelFiles | None, contestants: list[Contestant]) -> str:
    if files:
        return files.name
    return next(contestant.remote.model for contestant in contestants if contestant.remote)


def _once_rows(contestants: list[Contestant]) -> dict[str, Row]:
    rows = {}
    for title, unit in _ONCE_UNITS.items():
        cells = {
            contestant.name: Cell([contestant.once[title]])
            for contestant in contestants
            if title in contestant.once
        }
        if cells:
            rows[title] = Row(unit, cells)
    return rows


def _save(results: Results, text: str, folder: Path) -> None:
    contents = {
        "bench.md": text,
        "bench.json": json.dumps(asdict(results), indent=1),
        "bench.svg": chart(results),
    }
    with writing(folder):
        for name, content in contents.items():
            (folder / name).write_text(content + "\n", "utf-8")
    print(f"wrote bench.md, bench.json and bench.svg in {folder}", file=sys.stderr)
