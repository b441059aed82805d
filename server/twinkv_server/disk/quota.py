"""What the folder holds, for all models and all servers, and pruning it by time of last use."""

import os
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ABOUT = "about.json"


class Entry(NamedTuple):
    used_ns: int
    size: int
    path: Path


def states_folder(cache_dir: Path) -> Path:
    return cache_dir / "states"


def scan(root: Path) -> list[Entry]:
    """The least recently used first. Links are not followed, and files may vanish meanwhile."""
    entries = []
    for folder, _, names in os.walk(root):
        for name in names:
            with suppress(OSError):
                status = (path := Path(folder, name)).lstat()
                entries += [Entry(status.st_mtime_ns, status.st_size, path)] * (name != ABOUT)
    return sorted(entries)


def prune(entries: list[Entry], most: int, spared: Container[Path] = (), before_ns: int = 0) -> int:
    """Delete down to `most` bytes, and all that was last used before a time. Returns the rest."""
    left = sum(entry.size for entry in entries)
    for used_ns, size, path in entries:
        if (left > most or used_ns < before_ns or not most) and path not in spared:
            path.unlink(missing_ok=True)
            left -= size
            with suppress(OSError):
                path.parent.rmdir()
    return left
