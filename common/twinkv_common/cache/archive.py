"""What the core asks of a slower tier, and which of its states it puts there."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, Protocol

from ..engine import EXPORT_TOKENS, Arrays, Engine
from .tree import Mark, Node, source_of

Kind = Literal["kv", "state", "shared"]  # the last two are checkpoints


class Piece(NamedTuple):
    """The KV of some tokens within one block of `EXPORT_TOKENS`, or the checkpoint at `end`."""

    kind: Kind
    start: int
    end: int


class LostPieceError(Exception):
    """A piece was damaged or has gone. It will not be listed again."""


class Reading(Protocol):
    def next(self, wait: bool) -> tuple[Piece, Arrays] | None:
        """None if the next piece is not in memory yet, even after a short `wait`."""

    def close(self) -> None: ...


class SavedPrefix(Protocol):
    """The pieces that lie along one run of tokens. No method waits for a file's content."""

    def block(self, start: int) -> list[Piece]:
        """The pieces whose last token is in the block that starts there."""

    def read(self, pieces: list[Piece]) -> Reading:
        """They are spared from the quota until the reading is closed."""

    def has_room(self, piece: Piece, urgent: bool) -> bool:
        """Whether to export it. An `urgent` one cannot wait for the writes before it."""

    def write(self, piece: Piece, arrays: Arrays) -> None: ...

    def keep(self, pieces: list[Piece], alone: bool) -> None:
        """Mark these as just used. If `alone`, drop the other checkpoints of kind `state`."""


class Archive(Protocol):
    def shelf(self, space: str, tokens: list[int]) -> SavedPrefix: ...


def saved_pieces(shelf: SavedPrefix, start: int, limit: int, recurrent: bool) -> list[Piece]:
    """What takes a state at `start` furthest towards `limit`."""
    found: list[Piece] = []
    checkpoint = None
    for first in range(start - start % EXPORT_TOKENS, limit, EXPORT_TOKENS):
        pieces = [piece for piece in shelf.block(first) if piece.end <= limit]
        found += _cover(pieces, max(start, first))
        reached = found[-1].end if found else start
        usable = (p for p in pieces if p.kind != "kv" and start < p.end <= reached)
        checkpoint = max(usable, key=lambda piece: piece.end, default=checkpoint)
        if reached < first + EXPORT_TOKENS:
            break
    if not recurrent:
        return found
    return [*(p for p in found if p.start < checkpoint.end), checkpoint] if checkpoint else []


def save(engine: Engine, archive: Archive, space: str, node: Node, urgent: bool) -> Iterator[None]:
    """Each step exports one piece that the archive lacks. The tree must not change meanwhile.

    Of the checkpoints, only the first that is shared (the system prompt's) and the last are kept.
    """
    path = list(node.lineage())[::-1]
    shelf = archive.shelf(space, [token for n in path for token in n.tokens])
    shared = [n for n in path if n.checkpoint and n.checkpoint.mark is Mark.SHARED][:1]
    wanted: list[Piece] = []
    for stop in dict.fromkeys([*shared, node]):
        # KV is cut at each checkpoint, since what follows may not match the next request.
        done = wanted[-1].end if wanted else 0
        for first in range(done - done % EXPORT_TOKENS, stop.end, EXPORT_TOKENS):
            start, end = max(done, first), min(first + EXPORT_TOKENS, stop.end)
            there = [piece for piece in shelf.block(first) if piece.end <= end]
            wanted += (found := _cover(there, start))
            reached = found[-1].end if found else start
            missing = [Piece("kv", reached, end)] if reached < end else []
            if stop.checkpoint and end == stop.end:
                checkpoint = Piece("shared" if stop in shared else "state", end, end)
                (wanted if checkpoint in there else missing).append(checkpoint)
            for piece in missing:
                if not shelf.has_room(piece, urgent):
                    return
                if piece.kind != "kv" and stop.checkpoint:
                    arrays = engine.export_checkpoint(stop.checkpoint.handle)
                else:
                    arrays = engine.export_kv(source_of(node), range(piece.start, piece.end))
                shelf.write(piece, arrays)
                wanted.append(piece)
                yield
    shelf.keep(wanted, node.final)
    node.unsaved = False


def _cover(pieces: list[Piece], start: int) -> list[Piece]:
    """Pieces of KV that follow each other from `start`, as far as they go. They may overlap."""
    covering = []
    while further := [p for p in pieces if p.kind == "kv" and p.start <= start < p.end]:
        covering.append(max(further, key=lambda piece: piece.end))
        start = covering[-1].end
    return covering
