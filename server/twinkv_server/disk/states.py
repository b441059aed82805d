"""The core's `Archive`. The folder is its own index, with a subfolder for each block of tokens."""

import hashlib
import re
import time
from collections import deque
from collections.abc import Iterable
from concurrent import futures
from pathlib import Path
from typing import Any, cast

import numpy as np

from twinkv_common.cache.archive import (
    LostPieceError,
    Piece,
    PieceKind,
    block_starts,
    contiguous_kv,
)
from twinkv_common.engine import EXPORT_TOKENS, Arrays

from .folder import Folder

_FILE_NAME = re.compile(r"(kv|state|shared)-([0-9]+)-([0-9]+)-[0-9a-f]{32}\.safetensors")
_READ_AHEAD = 4  # pieces
_READ_WAIT_SECONDS = 0.02
_MOST_OF_QUOTA = 0.9  # that one conversation may take


class States:
    """States on disk. The thread pool calls `refresh`, and the device thread `prefix`."""

    def __init__(self, folder: Folder, token_bytes: int, checkpoint_bytes: int) -> None:
        self.folder = folder
        self.readers = futures.ThreadPoolExecutor(2, "twinkv-read")
        self.token_bytes = token_bytes
        self.checkpoint_bytes = checkpoint_bytes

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
        self._tokens = np.array(tokens, "<i4")
        self._anchors = [_digest(space.encode())]  # for each block, a hash of all before it
        self._now_ns = time.time_ns()

    def refresh(self) -> None:
        """List each block's subfolder up to the first gap in the KV, and all that were known."""
        listing = self._folder.listing
        is_past_gap = False
        for start in block_starts(0, len(self._tokens)):
            group = self._anchor(start)
            if is_past_gap:
                if listing.known(group):  # whatever made the gap may have deleted these too
                    listing.refresh(group)
            # A long conversation's turns come quickly, and its whole blocks rarely change.
            elif not listing.is_fresh(group) or not self._is_whole(start):
                listing.refresh(group)
                is_past_gap = not self._is_whole(start)

    def block(self, start: int) -> list[Piece]:
        end = min(start + EXPORT_TOKENS, len(self._tokens))
        pieces = []
        for name in sorted(self._folder.listing.known(self._anchor(start))):
            found = _FILE_NAME.fullmatch(name)
            if not found:
                continue
            piece = Piece(cast(PieceKind, found[1]), int(found[2]), int(found[3]))
            # Other conversations that part from this one within the block share its subfolder.
            if start < piece.end <= end and self._file_name(piece) == name:
                pieces.append(piece)
        return pieces

    def read(self, pieces: list[Piece]) -> "_Reading":
        self._folder.later(self._touch, pieces)
        return _Reading(self._states, {piece: self._path(piece) for piece in pieces})

    def can_write(self, piece: Piece, urgent: bool) -> bool:
        states = self._states
        # Past the quota, a conversation's end would push out its own start.
        conversation_bytes = piece.end * states.token_bytes + states.checkpoint_bytes
        if conversation_bytes >= _MOST_OF_QUOTA * self._folder.quota_bytes:
            return False
        if piece.is_checkpoint:
            return self._folder.can_write(states.checkpoint_bytes, urgent)
        return self._folder.can_write((piece.end - piece.start) * states.token_bytes, urgent)

    def write(self, piece: Piece, arrays: Arrays) -> None:
        self._folder.write(self._path(piece), arrays, self._used_ns(piece))

    def keep(self, pieces: list[Piece], superseded: list[Piece]) -> None:
        def tidy() -> None:
            self._touch(pieces)
            if superseded and all(self._path(piece).exists() for piece in pieces):
                for piece in superseded:
                    self._folder.delete(self._path(piece))

        self._folder.later(tidy)

    def _is_whole(self, start: int) -> bool:
        kv = contiguous_kv(self.block(start), start)
        return bool(kv) and kv[-1].end == start + EXPORT_TOKENS

    def _touch(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self._folder.touch(self._path(piece), self._used_ns(piece))

    def _used_ns(self, piece: Piece) -> int:
        """Later tokens count as older, so that the quota shortens a conversation from its end."""
        return self._now_ns - 100 * piece.end

    def _path(self, piece: Piece) -> Path:
        return self._folder.path / self._anchor(_block_of(piece)) / self._file_name(piece)

    def _file_name(self, piece: Piece) -> str:
        key = self._key(_block_of(piece), piece.end)
        return f"{piece.kind}-{piece.start}-{piece.end}-{key}.safetensors"

    def _anchor(self, start: int) -> str:
        while len(self._anchors) <= start // EXPORT_TOKENS:
            previous = (len(self._anchors) - 1) * EXPORT_TOKENS
            self._anchors.append(self._key(previous, previous + EXPORT_TOKENS))
        return self._anchors[start // EXPORT_TOKENS]

    def _key(self, start: int, end: int) -> str:
        return _digest(self._anchor(start).encode() + self._tokens[start:end].tobytes())


class _Reading:
    def __init__(self, states: States, paths: dict[Piece, Path]) -> None:
        self._states = states
        self._paths = paths
        self._unread = deque(paths)
        self._reads: deque[tuple[Piece, futures.Future[Any]]] = deque()
        states.folder.pin(paths.values())

    def next(self, wait: bool) -> tuple[Piece, Arrays] | None:
        while self._unread and len(self._reads) < _READ_AHEAD:
            piece = self._unread.popleft()
            read = self._states.readers.submit(self._states.folder.read, self._paths[piece])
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
        self._states.folder.unpin(self._paths.values())
        self._paths = {}


def _block_of(piece: Piece) -> int:
    """Where the block that has the piece's last token begins."""
    return (piece.end - 1) // EXPORT_TOKENS * EXPORT_TOKENS


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
