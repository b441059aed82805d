"""A folder's file names, kept in memory so that the device thread never waits for a disk."""

import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from twinkv_common.cache.archive import Piece

from .names import parse_piece_file

STALE_SECONDS = 10  # after which other servers may have changed what was listed
_CROWD = 1000  # files in one subfolder, which take about a millisecond to list again


class _Subfolder:
    """Its pieces are indexed by key, as thousands of chats may part ways within one block."""

    def __init__(self) -> None:
        self.listed_at = -math.inf
        self.files: set[str] = set()
        self.queued: set[str] = set()  # to be written, and already readable from memory
        self.pieces: dict[tuple[int, str], list[Piece]] = {}  # by their end and their key
        self.ends: Counter[int] = Counter()

    def add(self, file: str) -> None:
        if file in self.files:
            return
        self.files.add(file)
        parsed = parse_piece_file(file)
        if parsed:
            piece, key = parsed
            self.pieces.setdefault((piece.end, key), []).append(piece)
            self.ends[piece.end] += 1

    def discard(self, file: str) -> None:
        if file not in self.files or file in self.queued:
            return
        self.files.remove(file)
        parsed = parse_piece_file(file)
        if parsed:
            piece, key = parsed
            self.pieces[piece.end, key].remove(piece)
            if not self.pieces[piece.end, key]:
                del self.pieces[piece.end, key]
            self.ends[piece.end] -= 1
            if not self.ends[piece.end]:
                del self.ends[piece.end]


class Listing:
    """The files in each subfolder, as last listed or written. Any thread may use it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()  # never held while a disk is asked
        self._subfolders: dict[str, _Subfolder] = {}  # only those that have files
        self._unreadable: set[str] = set()  # names that are there, but neither read nor deleted

    def __contains__(self, group: str) -> bool:
        return group in self._subfolders

    def files(self, group: str) -> set[str]:
        with self._lock:
            subfolder = self._subfolders.get(group)
            return set(subfolder.files) if subfolder else set()

    def pieces(self, group: str, ends: range, key_at: Callable[[int], str]) -> list[Piece]:
        """The pieces that end within `ends` and have the key of that position."""
        with self._lock:
            subfolder = self._subfolders.get(group)
            if not subfolder:
                return []
            pieces: list[Piece] = []
            for end in subfolder.ends:
                if end in ends:
                    pieces += subfolder.pieces.get((end, key_at(end)), ())
        return sorted(pieces)

    def is_fresh(self, group: str) -> bool:
        subfolder = self._subfolders.get(group)
        return subfolder is not None and time.monotonic() - subfolder.listed_at < STALE_SECONDS

    def is_resting(self, group: str) -> bool:
        """Whether a crowded subfolder is not yet due to be listed again.

        Its rest grows with its size, so the share of time that listing it takes stays the same.
        """
        subfolder = self._subfolders.get(group)
        if not subfolder or len(subfolder.files) < _CROWD:
            return False
        rest = STALE_SECONDS * len(subfolder.files) / _CROWD
        return time.monotonic() - subfolder.listed_at < rest

    def refresh(self, group: str) -> None:
        """List one subfolder. A file that is written meanwhile stays known."""
        with self._lock:
            subfolder = self._subfolders.get(group)
            settled = subfolder.files - subfolder.queued if subfolder else set()
        found = set()
        with suppress(OSError):
            found = set(os.listdir(f"{self._path}/{group}"))
        # The device thread takes this lock too, so it is held for one file at a time.
        for file in found - settled:
            with self._lock:
                if f"{group}/{file}" not in self._unreadable:
                    self._subfolder(group).add(file)
        for file in settled - found:
            self.forget(f"{group}/{file}")
        with self._lock:
            if group in self._subfolders:
                self._subfolders[group].listed_at = time.monotonic()

    def add_queued(self, name: str) -> None:
        group, file = name.split("/")
        with self._lock:
            self._unreadable.discard(name)
            subfolder = self._subfolder(group)
            subfolder.add(file)
            subfolder.queued.add(file)

    def end_queued(self, name: str, written: bool) -> None:
        group, file = name.split("/")
        with self._lock:
            self._subfolders[group].queued.remove(file)
        if not written:
            self.forget(name)

    def mark_readable(self, name: str) -> None:
        with self._lock:
            self._unreadable.discard(name)

    def forget(self, name: str, unreadable: bool = False) -> None:
        """An `unreadable` file is left out of later listings too, until it is written again."""
        group, _, file = name.partition("/")
        with self._lock:
            if unreadable:
                self._unreadable.add(name)
            else:
                self._unreadable.discard(name)
            subfolder = self._subfolders.get(group)
            if subfolder:
                subfolder.discard(file)
                if not subfolder.files:
                    del self._subfolders[group]

    def _subfolder(self, group: str) -> _Subfolder:
        if group not in self._subfolders:
            self._subfolders[group] = _Subfolder()
        return self._subfolders[group]
