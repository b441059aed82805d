"""What the core asks of a slower tier, and which of the pieces there are worth restoring."""

from typing import Literal, NamedTuple, Protocol

from ..engine import EXPORT_TOKENS, Arrays

# `state` is a conversation's own checkpoint, and `shared` is one that others resume from too.
PieceKind = Literal["kv", "state", "shared"]


class Piece(NamedTuple):
    """The KV of some tokens within one block of `EXPORT_TOKENS`, or the checkpoint at `end`."""

    kind: PieceKind
    start: int
    end: int

    @property
    def is_checkpoint(self) -> bool:
        return self.kind != "kv"


class LostPieceError(Exception):
    """A piece was damaged or has gone. It will not be listed again."""


class Reading(Protocol):
    """Pieces that other threads are reading ahead, in order."""

    def next(self, wait: bool) -> tuple[Piece, Arrays] | None:
        """None if the next piece is not in memory yet, even after a short `wait`."""

    def close(self) -> None: ...


class SavedPrefix(Protocol):
    """The pieces along one run of tokens. The device thread uses it, so it touches no file."""

    def block(self, start: int) -> list[Piece]:
        """The known pieces whose last token is in the block that starts there."""

    def read(self, pieces: list[Piece]) -> Reading:
        """The pieces are spared from the quota until the reading is closed."""

    def can_write(self, piece: Piece, urgent: bool) -> bool:
        """Whether to export the piece. Unless `urgent`, it may wait a second for earlier writes."""

    def write(self, piece: Piece, arrays: Arrays) -> None: ...

    def keep(self, pieces: list[Piece], superseded: list[Piece]) -> None:
        """Mark `pieces` as just used. Once they are all safely stored, delete `superseded`."""


class Archive(Protocol):
    @property
    def quota_tokens(self) -> int:
        """How many tokens of KV would fill it."""

    @property
    def is_behind(self) -> bool:
        """Whether so much is still to be written that a save which can wait should wait."""

    def refresh(self, space: str, tokens: list[int]) -> None:
        """Learn what is stored along these tokens. It lists files, so the thread pool calls it."""

    def prefix(self, space: str, tokens: list[int]) -> SavedPrefix: ...


def block_starts(start: int, end: int) -> range:
    """Where each block that has some of these tokens begins."""
    return range(start - start % EXPORT_TOKENS, end, EXPORT_TOKENS)


def contiguous_kv(pieces: list[Piece], start: int) -> list[Piece]:
    """Pieces of KV that follow each other from `start`, as far as they go. They may overlap."""
    chain: list[Piece] = []
    while True:
        further = [p for p in pieces if not p.is_checkpoint and p.start <= start < p.end]
        if not further:
            return chain
        chain.append(max(further, key=lambda piece: piece.end))
        start = chain[-1].end


def restorable_pieces(
    saved: SavedPrefix, start: int, limit: int, needs_checkpoint: bool
) -> list[Piece]:
    """The pieces that take a state at `start` furthest towards `limit`."""
    kv: list[Piece] = []
    checkpoints: list[Piece] = []
    for block in block_starts(start, limit):
        pieces = [piece for piece in saved.block(block) if piece.end <= limit]
        kv += contiguous_kv(pieces, max(start, block))
        reached = kv[-1].end if kv else start
        checkpoints += [p for p in pieces if p.is_checkpoint and start < p.end <= reached]
        if reached < block + EXPORT_TOKENS:
            break
    if not needs_checkpoint:
        return kv
    if not checkpoints:
        return []
    last = max(checkpoints, key=lambda piece: piece.end)
    return [*(piece for piece in kv if piece.start < last.end), last]
