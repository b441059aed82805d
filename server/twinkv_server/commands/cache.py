"""`twinkv cache`. It is safe beside running servers, for which a missing file is a miss."""

import json
import shutil
import time
from datetime import datetime
from pathlib import Path

import click
from rich.table import Column, Table

from twinkv_common.errors import StartupError
from twinkv_common.model.sizing import show_bytes

from ..disk import quota
from ..flags import checks
from ..flags.options import flag
from ..flags.parsing import command
from ..paths import cache_dir
from .output import add_row, render

_DAY_NS = 86_400 * 10**9


@command(
    click.Argument(
        ["action"],
        type=checks.keyword(["list", "prune", "clear"]),
        default="list",
        metavar="[list|prune|clear]",
    ),
    flag("--disk-cache", checks.size, "prune down to this", metavar="SIZE", has_variable=False),
    flag(
        "--older-than",
        checks.integer(0, 10**4),
        "prune what has been unused so long",
        metavar="DAYS",
        has_variable=False,
    ),
)
def cache(action: str, disk_cache: int | None, older_than: int | None) -> None:
    """List, prune or clear the disk cache."""
    has_limit = older_than is not None or disk_cache is not None
    if has_limit != (action == "prune"):
        raise StartupError(
            "`twinkv cache prune` needs --disk-cache or --older-than, and only it takes them"
        )
    root = quota.states_folder(cache_dir())
    entries = quota.scan(root)
    if action == "list":
        _list(root, entries)
        return
    try:
        if action == "prune":
            left = _prune(entries, max_bytes=disk_cache, max_days=older_than)
        else:
            left = _clear(root, entries)
    except OSError as error:
        raise StartupError(f"cannot delete {error.filename} ({error.strerror})") from error
    deleted = _total_bytes(entries) - left
    print(f"deleted {show_bytes(deleted)}; {show_bytes(left)} is left in {root}")


def _list(root: Path, entries: list[quota.Entry]) -> None:
    table = Table.grid(Column(justify="right"), Column(justify="right"), padding=(0, 2))
    for folder in sorted(root.glob("*")):
        own = [entry for entry in entries if f"{entry.path}/".startswith(f"{folder}/")]
        files = [entry for entry in own if not entry.is_folder]
        if not files:
            continue
        last_used = datetime.fromtimestamp(max(entry.used_ns for entry in files) / 1e9)
        add_row(
            table,
            f"{show_bytes(_total_bytes(own)):>10}",
            f"{len(files):6} files",
            f"used {last_used:%Y-%m-%d %H:%M}",
            _describe(folder),
        )
    if table.row_count:
        print(render(table))
    print(f"{show_bytes(_total_bytes(entries)):>10}  in {root}")


def _prune(entries: list[quota.Entry], max_bytes: int | None, max_days: int | None) -> int:
    """Returns the bytes that are left."""
    if max_bytes is None:
        max_bytes = _total_bytes(entries) + 1  # never 0, which would delete empty files too
    oldest_ns = 0
    if max_days is not None:
        oldest_ns = time.time_ns() - max_days * _DAY_NS
    return quota.prune(entries, max_bytes, before_ns=oldest_ns)


def _clear(root: Path, entries: list[quota.Entry]) -> int:
    """Returns the bytes that are left."""
    quota.prune(entries, 0)
    for folder in root.glob("*"):
        shutil.rmtree(folder, ignore_errors=True)
    return _total_bytes(quota.scan(root))


def _total_bytes(entries: list[quota.Entry]) -> int:
    return sum(entry.size for entry in entries)


def _describe(folder: Path) -> str:
    """The model whose states the folder holds, on one line."""
    try:
        about = json.loads((folder / quota.ABOUT_FILE).read_text())
        return " ".join(f"{about['model']} ({about['precision']})".split())
    except (OSError, ValueError, LookupError, TypeError):
        return f"unknown ({folder.name})"
