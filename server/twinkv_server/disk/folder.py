"""One binding's files. A thread writes them, within the quota and the write rate.

Files never change and are named by their content, so servers share a folder with no lock.
"""

import errno
import json
import logging
import math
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
from .listing import STALE_SECONDS, Listing

log = logging.getLogger("twinkv")

_LEFT_FREE_BYTES = 1 << 30  # of the disk, for the user's other programs
_IDLE_BACKLOG_BYTES = 256 << 20  # an idle save waits while more than this is queued
_HEADER_BYTES = 1024  # more than a file's header takes, besides its `about`


class Folder:
    """The device thread may queue writes and pin files. Other threads make the disk's calls."""

    def __init__(
        self, root: Path, binding: str, about: Any, quota_bytes: int, hourly_bytes: int
    ) -> None:
        self.path = root / f"v{files.VERSION}-{binding}"
        self.listing = Listing(self.path)
        self.quota_bytes = quota_bytes
        self.saving = True  # False once the disk has refused a write
        self.used = 0  # bytes under the root, by all models
        self.written = 0  # bytes, by this server
        self._root = root
        self._about = json.dumps(about).encode()
        self._scanned_at = -math.inf

        self._changed = threading.Condition()  # guards the fields below
        self._hourly_bytes = hourly_bytes
        self._allowance = float(hourly_bytes)  # what the write rate permits now
        self._refilled_at = time.monotonic()
        self._queued: dict[Path, Arrays] = {}
        self._backlog_bytes = 0
        # States that are being evicted wait in memory for their turn.
        self._most_backlog_bytes = max(psutil.virtual_memory().available // 8, _IDLE_BACKLOG_BYTES)
        self._pinned: Counter[Path] = Counter()

        self._writer = ThreadPoolExecutor(1, "twinkv-disk")
        self.later(self._make_space, 0)

    def names(self, group: str) -> set[str]:
        """What a subfolder holds now."""
        self.listing.refresh(group)
        return self.listing.known(group)

    def read(self, path: Path) -> tuple[Arrays, Any] | None:
        """A file's arrays and `about`. None, and a line in the log, if it cannot be trusted."""
        queued = self._queued.get(path)
        if queued:
            return queued, None
        try:
            return files.read(path)
        except FileNotFoundError:
            log.info("disk cache: %s has been pruned", path.name)
            if not path.is_symlink():
                self.listing.forget(path)
                return None
        except Exception as error:  # whatever is in the file, it is only a miss
            log.warning("disk cache: %s is not used (%s)", path, error)
            if _is_transient(error):
                self.listing.forget(path, unreadable=True)
                return None
        try:
            self.delete(path)
        except OSError:
            self.listing.forget(path, unreadable=True)
        return None

    def delete(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self.listing.forget(path)

    def pin(self, paths: Iterable[Path]) -> None:
        """Spare files from the quota, until as many calls of `unpin`."""
        with self._changed:
            self._pinned += Counter(paths)

    def unpin(self, paths: Iterable[Path]) -> None:
        with self._changed:
            self._pinned -= Counter(paths)

    @property
    def is_behind(self) -> bool:
        return self._backlog_bytes >= _IDLE_BACKLOG_BYTES

    def can_write(self, size: int, urgent: bool) -> bool:
        """Whether the write rate and the backlog allow `size` more bytes."""
        with self._changed:
            now = time.monotonic()
            earned = (now - self._refilled_at) * self._hourly_bytes / 3600
            self._allowance = min(self._allowance + earned, self._hourly_bytes)
            self._refilled_at = now
            if not urgent:
                self._changed.wait_for(lambda: not self.is_behind, 1)
            has_backlog_space = self._backlog_bytes < self._most_backlog_bytes
            return self.saving and size <= self._allowance and has_backlog_space

    def lift_rate(self) -> None:
        """End the limit on the write rate, for the last save."""
        with self._changed:
            self._hourly_bytes = 1 << 62
            self._allowance = self._hourly_bytes

    def write(self, path: Path, arrays: Arrays, used_ns: int) -> None:
        """Queue a file, which can be listed and read at once."""
        size = _size(arrays)
        with self._changed:
            if not self.saving or path in self._queued:
                return
            self._queued[path] = arrays
            self._backlog_bytes += size
            self._allowance -= size
            self.listing.add_queued(path)
        self.later(self._write_queued, path, used_ns)

    def write_now(self, path: Path, arrays: Arrays, about: Any) -> bool:
        """Returns whether the quota allowed it. Only the writer's thread may call this."""
        most_bytes = _size(arrays) + 2 * len(json.dumps(about)) + _HEADER_BYTES
        if not self.saving or not self._make_space(most_bytes):
            return False
        files.write(path, arrays, about)
        self.listing.mark_readable(path)
        size = path.stat().st_size
        self.used += size
        self.written += size
        return True

    def touch(self, path: Path, used_ns: int) -> None:
        with suppress(OSError):
            try:
                os.utime(path, ns=(used_ns, used_ns))
            except FileNotFoundError:  # another server pruned it, so the next save writes it again
                self.listing.forget(path)

    def later(self, task: Callable[..., object], *arguments: Any) -> None:
        """Run a task on the writer's thread, after the writes so far."""
        with suppress(RuntimeError):  # the folder is closed
            self._writer.submit(self._run_guarded, task, *arguments)

    def close(self) -> None:
        """Returns when everything queued has been written."""
        self._writer.shutdown()

    def _run_guarded(self, task: Callable[..., object], *arguments: Any) -> None:
        try:
            task(*arguments)
        except FileNotFoundError:
            log.info("disk cache: a file was not saved, as its folder was being pruned")
        except OSError as error:
            if _is_transient(error):
                log.warning("disk cache: a file was not saved (%s)", error.strerror)
            elif self.saving:
                log.warning("saving to %s is now off: %s", self._root, error.strerror)
                self.saving = False

    def _write_queued(self, path: Path, used_ns: int) -> None:
        arrays = self._queued[path]
        written = False
        try:
            written = self.write_now(path, arrays, None)
            self.touch(path, used_ns)
        finally:
            with self._changed:
                del self._queued[path]
                self.listing.end_queued(path, written)
                self._backlog_bytes -= _size(arrays)
                self._changed.notify_all()

    def _make_space(self, size: int) -> bool:
        """Prune as needed. Returns whether `size` more bytes are within the quota."""
        if not (self.path / quota.ABOUT_FILE).exists():
            files.write_private(self.path / quota.ABOUT_FILE, self._about)
        is_stale = time.monotonic() > self._scanned_at + STALE_SECONDS
        if is_stale or self.used + size > self.quota_bytes:
            entries = quota.scan(self._root)
            self._scanned_at = time.monotonic()
            self.used = sum(entry.size for entry in entries)
            if size <= self.quota_bytes < self.used + size:
                self._prune(entries, size)
        if shutil.disk_usage(self._root).free < size + _LEFT_FREE_BYTES:
            raise OSError(errno.ENOSPC, "the disk has under 1 GiB free")
        return self.used + size <= self.quota_bytes

    def _prune(self, entries: list[quota.Entry], size: int) -> None:
        # A twentieth more than is needed goes, so that the next write needs no scan.
        target = max(self.quota_bytes - size - self.quota_bytes // 20, 0)
        with self._changed:
            pinned = set(self._pinned)
        self.used = quota.prune(entries, target, pinned, on_delete=self.listing.forget)


def _size(arrays: Arrays) -> int:
    return sum(int(array.nbytes) for array in arrays.values())


def _is_transient(error: Exception) -> bool:
    """Such an error says nothing about the file or the disk."""
    if isinstance(error, OSError):
        return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE)
    return isinstance(error, MemoryError)
