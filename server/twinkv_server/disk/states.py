"""The core's `Archive`. The folder is its own index: a subfolder for each block of tokens."""

import hashlib
import re
import time
from collections import deque
from concurrent import futures
from pathlib import Path
from typing import Any, cast

import numpy as np

from twinkv_common.cache.archive import Kind, LostPieceError, Piece
from twinkv_common.engine import EXPORT_TOKENS, Arrays

from .folder import Folder

_NAME = re.compile(r"(kv|state|shared)-([0-9]+)-([0-9]+)-[0-9a-f]{32}\.safetensors")
_READ_AHEAD = 4


class States:
    def __init__(self, folder: Folder, token_bytes: int, checkpoint_bytes: int) -> None:
        self.folder, self.readers = folder, futures.ThreadPoolExecutor(2, "twinkv-read")
        self.token_bytes = token_bytes
        self.checkpoint_bytes = checkpoint_bytes

    def shelf(self, space: str, tokens: list[int]) -> "_Shelf":
        return _Shelf(self, space, tokens)


class _Shelf:
    def __init__(self, states: States, space: str, tokens: list[int]) -> None:
        self._states, self._folder = states, states.folder
        self._tokens = np.array(tokens, "<i4")
        self._anchors = [_digest(space.encode())]  # of all before each block
        self._now_ns = time.time_ns()

    def block(self, start: int) -> list[Piece]:
        pieces = []
        for name in sorted(self._folder.names(self._anchor(start))):
            if found := _NAME.fullmatch(name):
                piece = Piece(cast(Kind, found[1]), int(found[2]), int(found[3]))
                end = min(start + EXPORT_TOKENS, len(self._tokens))
                if start < piece.end <= end and self._path(piece).name == name:
                    pieces.append(piece)
        return pieces

    def read(self, pieces: list[Piece]) -> "_Reading":
        self._folder.later(self._touch, pieces)
        return _Reading(self._states, {piece: self._path(piece) for piece in pieces})

    def has_room(self, piece: Piece, urgent: bool) -> bool:
        states = self._states
        # Past the quota, a conversation's end would push out its own start.
        fits = piece.end * states.token_bytes + states.checkpoint_bytes < 0.9 * self._folder.most
        size = (piece.end - piece.start) * states.token_bytes or states.checkpoint_bytes
        return fits and self._folder.has_room(size, urgent)

    def write(self, piece: Piece, arrays: Arrays) -> None:
        self._folder.write(self._path(piece), arrays, None, self._used_ns(piece))

    def keep(self, pieces: list[Piece], alone: bool) -> None:
        def tidy() -> None:
            self._touch(pieces)
            if alone and all(self._path(piece).exists() for piece in pieces):
                for start in range(0, len(self._tokens), EXPORT_TOKENS):
                    for old in self.block(start):
                        if old.kind == "state" and old.end < len(self._tokens):
                            self._path(old).unlink(missing_ok=True)

        self._folder.later(tidy)

    def _touch(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self._folder.touch(self._path(piece), self._used_ns(piece))

    def _used_ns(self, piece: Piece) -> int:
        """Later tokens seem older, so that the quota shortens a conversation from its end."""
        return self._now_ns - 100 * piece.end

    def _path(self, piece: Piece) -> Path:
        start = (piece.end - 1) // EXPORT_TOKENS * EXPORT_TOKENS
        name = f"{piece.kind}-{piece.start}-{piece.end}-{self._key(start, piece.end)}.safetensors"
        return self._folder.path / self._anchor(start) / name

    def _anchor(self, start: int) -> str:
        for at in range((len(self._anchors) - 1) * EXPORT_TOKENS, start, EXPORT_TOKENS):
            self._anchors.append(self._key(at, at + EXPORT_TOKENS))
        return self._anchors[start // EXPORT_TOKENS]

    def _key(self, start: int, end: int) -> str:
        return _digest(self._anchor(start).encode() + self._tokens[start:end].tobytes())


class _Reading:
    def __init__(self, states: States, paths: dict[Piece, Path]) -> None:
        self._states, self._paths, self._unread = states, paths, deque(paths)
        self._reads: deque[tuple[Piece, futures.Future[Any]]] = deque()
        states.folder.pin(paths.values(), 1)

    def next(self, wait: bool) -> tuple[Piece, Arrays] | None:
        while self._unread and len(self._reads) < _READ_AHEAD:
            path = self._paths[piece := self._unread.popleft()]
            self._reads.append((piece, self._states.readers.submit(self._states.folder.read, path)))
        if not futures.wait([self._reads[0][1]], 0.02 if wait else 0).done:
            return None
        piece, read = self._reads.popleft()
        if not (content := read.result()):
            raise LostPieceError
        return piece, content[0]

    def close(self) -> None:
        self._states.folder.pin(self._paths.values(), -1)
        self._paths = {}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
