"""What the disk cache holds, for all models and all servers, and pruning it by time of last use.

A file's modification time is its time of last use.
"""

import os
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from . import files

ABOUT_FILE = "about.json"  # names a folder's model; it is neither counted nor pruned


class Entry(NamedTuple):
    """One file. Entries sort by time of last use."""

    used_ns: int
    size: int
    path: Path


def states_folder(cache_dir: Path) -> Path:
    return cache_dir / "states"


def scan(root: Path) -> list[Entry]:
    """The files under `root`, least recently used first. Links are not followed."""
    entries = []
    for folder, _, names in os.walk(root):
        for name in names:
            if name == ABOUT_FILE:
                continue
            path = Path(folder, name)
            try:
                status = path.lstat()
            except OSError:
                continue  # another server may be pruning
            entries.append(Entry(used_ns=status.st_mtime_ns, size=status.st_size, path=path))
    return sorted(entries)


def prune(
    entries: list[Entry],
    max_bytes: int,
    spared: Container[Path] = (),
    before_ns: int = 0,
    on_delete: Callable[[Path], None] = lambda path: None,
) -> int:
    """Delete down to `max_bytes` bytes, and all that was last used before a time.

    Returns the bytes that are left. A limit of 0 deletes even empty files.
    """
    remaining = sum(entry.size for entry in entries)
    for entry in _pruning_order(entries):
        must_go = remaining > max_bytes or max_bytes == 0 or entry.used_ns < before_ns
        if must_go and entry.path not in spared:
            entry.path.unlink(missing_ok=True)
            on_delete(entry.path)
            remaining -= entry.size
            with suppress(OSError):  # the folder goes only if it is empty
                entry.path.parent.rmdir()
    return remaining


def _pruning_order(entries: list[Entry]) -> list[Entry]:
    """Least recently used first, where a record counts as used just after its newest descendant.

    A record is useless without its ancestors, so a conversation must be shortened from its end.
    Working that out here saves each turn from touching the files of all the turns before it.
    """
    unvisited = {entry.path: entry for entry in entries}
    ordered = []
    for newest in sorted(entries, reverse=True):
        path: Path | None = newest.path
        used_ns = newest.used_ns
        while path is not None and path in unvisited:
            ordered.append(unvisited.pop(path)._replace(used_ns=used_ns))
            path = _parent_record(path)
            used_ns += 1
    return sorted(ordered)


def _parent_record(path: Path) -> Path | None:
    """The file of the record that this file's record continues, if there is one."""
    if not files.is_record(path.name):
        return None
    match files.peek_about(path):
        case {"parent": str(name)}:
            return path.parent.parent / name
        case _:
            return None
