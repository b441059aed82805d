"""One binding's files. A thread writes them, within the quota and the write rate.

Files never change and are named by their content, so servers share a folder with no lock.
"""

import errno
import json
import logging
import os
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from twinkv_common.engine import Arrays

from . import files, quota

log = logging.getLogger("twinkv")

_LEFT_FREE = 1 << 30  # for the user's other programs
_RESCAN_SECONDS = 10  # to learn what other servers have written
_IDLE_BACKLOG = 256 << 20


class Folder:
    def __init__(self, root: Path, binding: str, about: Any, most: int, hourly: int) -> None:
        self.path, self.most = root / f"v{files.VERSION}-{binding}", most
        self.saving = True
        self.used = self.written = 0  # bytes
        self._root, self._about, self._hourly = root, json.dumps(about).encode(), hourly
        self._allowance, self._refilled, self._scanned = float(hourly), time.monotonic(), -1e9
        # States that are being evicted wait in memory for their turn.
        self._most_backlog = max(psutil.virtual_memory().available // 8, _IDLE_BACKLOG)
        self._changed = threading.Condition()
        self._pending: dict[Path, tuple[Arrays, Any]] = {}
        self._backlog = 0
        self._pinned: Counter[Path] = Counter()
        self._lost: set[Path] = set()  # unreadable, but not deleted
        self._writer = ThreadPoolExecutor(1, "twinkv-disk")
        self.later(self._prepare, 0)

    def names(self, group: str) -> set[str]:
        folder = self.path / group
        with self._changed:
            found = {path.name for path in self._pending if path.parent.name == group}
        with suppress(OSError):
            found.update(name for name in os.listdir(folder) if folder / name not in self._lost)
        return found

    def read(self, path: Path) -> tuple[Arrays, Any] | None:
        """None, and a line in the log, for a file that cannot be trusted."""
        try:
            return self._pending.get(path) or files.read(path)
        except FileNotFoundError:
            log.info("disk cache: %s has been pruned", path.name)
            if not path.is_symlink():
                return None
        except Exception as error:  # whatever is in the file, it is only a miss
            log.warning("disk cache: %s is not used (%s)", path, error)
            if _is_passing(error):
                self._lost.add(path)
                return None
        try:
            path.unlink(missing_ok=True)
        except OSError:
            self._lost.add(path)
        return None

    def pin(self, paths: Iterable[Path], change: int) -> None:
        with self._changed:
            self._pinned.update(dict.fromkeys(paths, change))
            self._pinned = +self._pinned

    def has_room(self, size: int, urgent: bool) -> bool:
        with self._changed:
            now = time.monotonic()
            earned, self._refilled = (now - self._refilled) * self._hourly / 3600, now
            self._allowance = min(self._allowance + earned, self._hourly)
            if not urgent:
                self._changed.wait_for(lambda: self._backlog < _IDLE_BACKLOG, 1)
            return self.saving and size <= self._allowance and self._backlog < self._most_backlog

    def lift_rate(self) -> None:
        """For the last save."""
        self._allowance = self._hourly = 1 << 62

    def write(self, path: Path, arrays: Arrays, about: Any, used_ns: int) -> None:
        size = sum(array.nbytes for array in arrays.values())
        with self._changed:
            if not self.saving or path in self._pending:
                return
            self._pending[path] = arrays, about
            self._backlog += size
            self._allowance -= size
        self.later(self._write, path, size, used_ns)

    def write_now(self, path: Path, arrays: Arrays, about: Any) -> None:
        """Only on the writer's thread."""
        most = sum(array.nbytes for array in arrays.values()) + 2 * len(json.dumps(about)) + 1024
        if self.saving and self._prepare(most):
            files.write(path, arrays, about)
            self._lost.discard(path)
            size = path.stat().st_size
            self.used, self.written = self.used + size, self.written + size

    def touch(self, path: Path, used_ns: int) -> None:
        with suppress(OSError):
            os.utime(path, ns=(used_ns, used_ns))

    def later(self, task: Callable[..., object], *arguments: Any) -> None:
        """Run on the writer's thread, after the writes so far."""

        def guarded() -> None:
            try:
                task(*arguments)
            except FileNotFoundError:
                log.info("disk cache: a file was not saved, as its folder was being pruned")
            except OSError as error:
                if _is_passing(error):
                    return log.warning("disk cache: a file was not saved (%s)", error.strerror)
                if self.saving:
                    log.warning("saving to %s is now off: %s", self._root, error.strerror)
                self.saving = False

        with suppress(RuntimeError):  # closed
            self._writer.submit(guarded)

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, path: Path, size: int, used_ns: int) -> None:
        try:
            self.write_now(path, *self._pending[path])
            self.touch(path, used_ns)
        finally:
            with self._changed:
                del self._pending[path]
                self._backlog -= size
                self._changed.notify_all()

    def _prepare(self, size: int) -> bool:
        if not (self.path / quota.ABOUT).exists():
            files.write_private(self.path / quota.ABOUT, self._about)
        if self.used + size > self.most or time.monotonic() > self._scanned + _RESCAN_SECONDS:
            entries, self._scanned = quota.scan(self._root), time.monotonic()
            self.used = sum(entry.size for entry in entries)
            if self.used + size > self.most >= size:
                # A little further, so that the next write needs no scan.
                target = max(self.most - size - self.most // 20, 0)
                self.used = quota.prune(entries, target, set(self._pinned.copy()))
        if shutil.disk_usage(self._root).free < size + _LEFT_FREE:
            raise OSError(errno.ENOSPC, "the disk has under 1 GiB free")
        return self.used + size <= self.most


def _is_passing(error: Exception) -> bool:
    """It says nothing of the file or of the disk."""
    codes = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE)
    return isinstance(error, MemoryError) or getattr(error, "errno", None) in codes
