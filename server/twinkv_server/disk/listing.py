"""A folder's file names, kept in memory so that the device thread never waits for a disk."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

STALE_SECONDS = 10  # after which other servers may have changed what was listed


class Listing:
    """The names in each subfolder, as last listed or written. Any thread may use it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()  # never held while a disk is asked
        self._names: dict[str, set[str]] = {}  # only of subfolders that have some
        self._listed_at: dict[str, float] = {}
        self._queued: set[Path] = set()  # to be written, and already readable from memory
        self._unreadable: set[Path] = set()  # there, but neither readable nor deleted

    def known(self, group: str) -> set[str]:
        with self._lock:
            return set(self._names.get(group, ()))

    def is_fresh(self, group: str) -> bool:
        listed_at = self._listed_at.get(group)
        return listed_at is not None and time.monotonic() - listed_at < STALE_SECONDS

    def refresh(self, group: str) -> None:
        """List one subfolder. A file that is written meanwhile stays known."""
        with self._lock:
            settled = self._names.get(group, set()) - _names_in(group, self._queued)
        found = set()
        with suppress(OSError):
            found = set(os.listdir(self._path / group))
        with self._lock:
            names = (self._names.get(group, set()) - settled) | found
            names |= _names_in(group, self._queued)
            self._listed_at[group] = time.monotonic()
            self._set(group, names - _names_in(group, self._unreadable))

    def add_queued(self, path: Path) -> None:
        with self._lock:
            self._queued.add(path)
            self._unreadable.discard(path)
            self._names.setdefault(path.parent.name, set()).add(path.name)

    def end_queued(self, path: Path, written: bool) -> None:
        with self._lock:
            self._queued.discard(path)
        if not written:
            self.forget(path)

    def mark_readable(self, path: Path) -> None:
        with self._lock:
            self._unreadable.discard(path)

    def forget(self, path: Path, unreadable: bool = False) -> None:
        """An `unreadable` file is left out of later listings too, until it is written again."""
        if path.parent.parent != self._path:
            return
        with self._lock:
            if path in self._queued:
                return
            if unreadable:
                self._unreadable.add(path)
            group = path.parent.name
            self._set(group, self._names.get(group, set()) - {path.name})

    def _set(self, group: str, names: set[str]) -> None:
        if names:
            self._names[group] = names
        else:
            self._names.pop(group, None)
            self._listed_at.pop(group, None)


def _names_in(group: str, paths: set[Path]) -> set[str]:
    return {path.name for path in paths if path.parent.name == group}
