"""What the disk cache holds, for all models and all servers, and pruning it by time of last use.

A file's modification time is its time of last use. Sizes are of disk blocks, as `du` counts them.
"""

import heapq
import math
import os
import stat
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from . import files, names

ABOUT_FILE = "about.json"  # names a folder's model; it is neither counted nor pruned
_STAT_BLOCK_BYTES = 512
_SWEEPS_PER_QUOTA = 20  # so that a twentieth of the quota is written during each
_LEAST_SWEEP_STEP = 4  # entries


class Entry(NamedTuple):
    """One file or folder. Entries sort by time of last use."""

    used_ns: int
    size: int
    path: str
    is_folder: bool


def states_folder(cache_dir: Path) -> Path:
    return cache_dir / "states"


def scan(root: Path) -> list[Entry]:
    """The files and folders under `root`. Links are not followed."""
    return list(_walk(str(root)))


def prune(entries: list[Entry], max_bytes: int, before_ns: int = 0) -> int:
    """Prune once, as `Inventory.prune` does. Returns the bytes that are left."""
    inventory = Inventory()
    for entry in entries:
        inventory.add(entry)
    inventory.prune(max_bytes, before_ns=before_ns)
    return inventory.used


class Inventory:
    """The known entries, in the order in which they go. Only one thread may use it.

    Its times may be out of date, so each file is looked at again just before it would be deleted.
    A record is useless without its ancestors, so it stays for as long as it has a child.
    """

    def __init__(self, on_gone: Callable[[str], None] = lambda path: None) -> None:
        self.used = 0  # bytes
        self.entries: dict[str, Entry] = {}
        self._on_gone = on_gone
        self._heap: list[Entry] = []  # one that is no longer in `entries` is skipped
        self._parents: dict[str, str] = {}  # of records
        self._children: Counter[str] = Counter()

    def add(self, entry: Entry) -> None:
        known = self.entries.get(entry.path)
        if entry == known:
            return
        self.entries[entry.path] = entry
        self.used += entry.size
        self._push(entry)
        if known:
            self.used -= known.size
        else:
            parent = _parent_record(entry.path)
            if parent:
                self._parents[entry.path] = parent
                self._children[parent] += 1

    def update(self, path: str) -> Entry | None:
        """Look at one path on the disk. None if nothing is there."""
        entry = _entry(path)
        if entry:
            self.add(entry)
        else:
            self._remove(path)
        return entry

    def has_child(self, path: str) -> bool:
        return path in self._children

    def delete(self, path: str) -> None:
        """Delete a file, and the folders that this leaves empty."""
        with suppress(FileNotFoundError):
            os.unlink(path)
        self._remove(path)
        self._delete_if_empty(os.path.dirname(path))

    def prune(self, max_bytes: int, spared: Container[str] = (), before_ns: int = 0) -> None:
        """Delete down to `max_bytes` bytes, and all that was last used before a time.

        A limit of 0 deletes even empty files.
        """

        def is_over() -> bool:
            return self.used > max_bytes or max_bytes == 0

        passed_over = []
        while self._heap and (is_over() or self._heap[0].used_ns < before_ns):
            entry = heapq.heappop(self._heap)
            if self.entries.get(entry.path) != entry or self.has_child(entry.path):
                continue
            if self.update(entry.path) != entry:
                continue  # it has gone, or has been used and so has a new place in the heap
            if entry.path in spared:
                passed_over.append(entry)
            elif entry.is_folder:
                self._delete_if_empty(entry.path)
            else:
                self.delete(entry.path)
        if is_over():
            for path in list(self._parents):  # any that are left claim to be their own ancestors
                self.delete(path)
        for entry in passed_over:
            self._push(entry)

    def _push(self, entry: Entry) -> None:
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self.entries):
            self._heap = list(self.entries.values())
            heapq.heapify(self._heap)

    def _remove(self, path: str) -> None:
        entry = self.entries.pop(path, None)
        if entry:
            self.used -= entry.size
        self._on_gone(path)
        parent = self._parents.pop(path, None)
        if parent:
            self._children[parent] -= 1
            if not self._children[parent]:
                del self._children[parent]
                if parent in self.entries:
                    self._push(self.entries[parent])

    def _delete_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            while folder in self.entries:
                os.rmdir(folder)
                self._remove(folder)
                folder = os.path.dirname(folder)


class Sweep:
    """Tells an inventory what other processes have written and deleted, a little at each write.

    It is paced by bytes, so a server adds only a small part of the quota before it knows of them.
    """

    def __init__(self, root: Path, inventory: Inventory, quota_bytes: int) -> None:
        self._root = str(root)
        self._inventory = inventory
        self._round_bytes = max(quota_bytes // _SWEEPS_PER_QUOTA, 1)
        self._steps = self._round()
        self._bytes_left = 0  # until this round must end; the first write waits for a whole one

    def advance(self, size: int) -> None:
        """Do the part of a round that is due before `size` bytes are written."""
        self._bytes_left -= size
        count = None
        if self._bytes_left > 0:
            share = math.ceil(len(self._inventory.entries) * size / self._round_bytes)
            count = max(share, _LEAST_SWEEP_STEP)
        done = sum(1 for _ in islice(self._steps, count))
        if count is None or done < count:
            self._steps = self._round()
            self._bytes_left = self._round_bytes

    def _round(self) -> Iterator[None]:
        unseen = set(self._inventory.entries)
        for entry in _walk(self._root):
            unseen.discard(entry.path)
            self._inventory.add(entry)
            yield
        for path in unseen:
            if path in self._inventory.entries:
                self._inventory.update(path)
                yield


def _walk(root: str) -> Iterator[Entry]:
    folders = [root]
    while folders:
        # Another server may be pruning. `scandir` reads a large folder a little at a time.
        with suppress(OSError), os.scandir(folders.pop()) as listed:
            for found in listed:
                entry = _entry(found.path)
                if entry and found.name != ABOUT_FILE:
                    if entry.is_folder:
                        folders.append(entry.path)
                    yield entry


def _entry(path: str) -> Entry | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    is_folder = stat.S_ISDIR(status.st_mode)
    size = status.st_blocks * _STAT_BLOCK_BYTES
    if not is_folder:
        size = max(size, status.st_size)  # some file systems count a new file's blocks only later
    return Entry(used_ns=status.st_mtime_ns, size=size, path=path, is_folder=is_folder)


def _parent_record(path: str) -> str | None:
    """The file of the record that this file's record continues, if there is one."""
    if not names.is_record(path):
        return None
    match files.peek_about(path):
        case {"parent": str(name)}:
            return f"{os.path.dirname(os.path.dirname(path))}/{name}"
        case _:
            return None
