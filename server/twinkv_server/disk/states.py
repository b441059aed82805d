"""The core's `Archive`. The folder is its own index, with a subfolder for each block of tokens."""

import hashlib
import struct
import time
from collections import deque
from collections.abc import Iterable
from concurrent import futures
from typing import Any

from twinkv_common.cache.archive import LostPieceError, Piece, block_starts, contiguous_kv
from twinkv_common.engine import EXPORT_TOKENS, Arrays

from .folder import Folder
from .names import piece_file

_TOKEN_BYTES = 4  # as a token is hashed
_READ_AHEAD = 4  # pieces
_READ_WAIT_SECONDS = 0.02


class States:
    """States on disk. The thread pool calls `refresh`, and the device thread `prefix`."""

    def __init__(self, folder: Folder, token_bytes: int, checkpoint_bytes: int) -> None:
        self.folder = folder
        self.readers = futures.ThreadPoolExecutor(2, "twinkv-read")
        self.token_bytes = token_bytes
        self.checkpoint_bytes = checkpoint_bytes

    @property
    def quota_tokens(self) -> int:
        return self.folder.quota_bytes // self.token_bytes

    @property
    def is_behind(self) -> bool:
        return self.folder.is_behind

    def refresh(self, space: str, tokens: list[int]) -> None:
        self.prefix(space, tokens).refresh()

    def prefix(self, space: str, tokens: list[int]) -> "_SavedPrefix":
        return _SavedPrefix(self, space, tokens)


class _SavedPrefix:
    def __init__(self, states: States, space: str, tokens: list[int]) -> None:
        self._states = states
        self._folder = states.folder
        self._length = len(tokens)
        self._packed = struct.pack(f"<{len(tokens)}i", *tokens)
        # By position, a hash of all the tokens before it. The writer's thread adds to it too.
        self._keys = {0: _digest(space.encode())}
        self._now_ns = time.time_ns()

    def refresh(self) -> None:
        """List each block's subfolder up to the first gap in the KV, and all that were known."""
        listing = self._folder.listing
        is_past_gap = False
        for start in block_starts(0, self._length):
            group = self._key(start)
            if is_past_gap:
                if group in listing:  # whatever made the gap may have deleted these too
                    self._refresh_block(start)
            # A long conversation's turns come quickly, and its whole blocks rarely change.
            elif not listing.is_fresh(group) or not self._is_whole(start):
                self._refresh_block(start)
                is_past_gap = not self._is_whole(start)

    def block(self, start: int) -> list[Piece]:
        ends = range(start + 1, min(start + EXPORT_TOKENS, self._length) + 1)
        return self._folder.listing.pieces(self._key(start), ends, self._key)

    def read(self, pieces: list[Piece]) -> "_Reading":
        self._folder.later_unless_busy(self._touch, pieces)
        return _Reading(self._states, {piece: self._name(piece) for piece in pieces})

    def can_write(self, piece: Piece, urgent: bool) -> bool:
        states = self._states
        if piece.is_checkpoint:
            return self._folder.can_write(states.checkpoint_bytes, urgent)
        return self._folder.can_write((piece.end - piece.start) * states.token_bytes, urgent)

    def write(self, piece: Piece, arrays: Arrays) -> None:
        self._folder.write(self._name(piece), arrays, self._used_ns(piece))

    def keep(self, pieces: list[Piece], superseded: list[Piece]) -> None:
        def tidy() -> None:
            if self._touch(pieces):
                for piece in superseded:
                    self._folder.delete(self._name(piece))

        self._folder.later_unless_busy(tidy)

    def _refresh_block(self, start: int) -> None:
        """Chats that part within a block share its subfolder, so a crowded one is seldom listed.

        Meanwhile another server's new files in it are missed only if they lead no further.
        """
        listing = self._folder.listing
        group = self._key(start)
        if listing.is_resting(group):
            for name in map(self._name, self.block(start)):
                if not self._folder.exists(name):
                    listing.forget(name)
            end = start + EXPORT_TOKENS
            if end >= self._length or self._is_whole(start):
                return
            if not self._folder.exists(self._key(end)):
                return
        listing.refresh(group)

    def _is_whole(self, start: int) -> bool:
        kv = contiguous_kv(self.block(start), start)
        return bool(kv) and kv[-1].end == start + EXPORT_TOKENS

    def _touch(self, pieces: Iterable[Piece]) -> bool:
        """Returns whether they are all on the disk."""
        found = [self._folder.touch(self._name(piece), self._used_ns(piece)) for piece in pieces]
        return all(found)

    def _used_ns(self, piece: Piece) -> int:
        """Later tokens count as older, so that the quota shortens a conversation from its end."""
        return self._now_ns - 100 * piece.end

    def _name(self, piece: Piece) -> str:
        return f"{self._key(_block_of(piece.end))}/{piece_file(piece, self._key(piece.end))}"

    def _key(self, end: int) -> str:
        """At the start of a block, this is the name of the block's subfolder."""
        unknown = []
        position = end
        while position not in self._keys:
            unknown.append(position)
            position = _block_of(position)
        for later in reversed(unknown):
            tokens = self._packed[position * _TOKEN_BYTES : later * _TOKEN_BYTES]
            self._keys[later] = _digest(self._keys[position].encode() + tokens)
            position = later
        return self._keys[end]


class _Reading:
    def __init__(self, states: States, names: dict[Piece, str]) -> None:
        self._states = states
        self._names = names
        self._unread = deque(names)
        self._reads: deque[tuple[Piece, futures.Future[Any]]] = deque()
        states.folder.pin(names.values())

    def next(self, wait: bool) -> tuple[Piece, Arrays] | None:
        while self._unread and len(self._reads) < _READ_AHEAD:
            piece = self._unread.popleft()
            read = self._states.readers.submit(self._states.folder.read, self._names[piece])
            self._reads.append((piece, read))
        piece, read = self._reads[0]
        if not futures.wait([read], _READ_WAIT_SECONDS if wait else 0).done:
            return None
        self._reads.popleft()
        content = read.result()
        if not content:
            raise LostPieceError
        arrays, _ = content
        return piece, arrays

    def close(self) -> None:
        self._states.folder.unpin(self._names.values())
        self._names = {}


def _block_of(end: int) -> int:
    """Where the block that has the last token before `end` begins."""
    return (end - 1) // EXPORT_TOKENS * EXPORT_TOKENS


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
