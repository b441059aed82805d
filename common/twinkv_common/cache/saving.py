"""Which of a conversation's states go to the archive, and which stay there.

All its KV is saved. Of its checkpoints only two are, as each costs thousands of tokens of KV: the
first shared one, which is usually the system prompt's, and the last.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ..engine import EXPORT_TOKENS, Engine
from .archive import Archive, Piece, PieceKind, SavedPrefix, block_starts, contiguous_kv
from .nodes import Node
from .prompt import Mark


class _Wanted(NamedTuple):
    piece: Piece
    is_stored: bool
    handle: int  # the sequence or the checkpoint to export it from


def save(engine: Engine, archive: Archive, space: str, node: Node, urgent: bool) -> Iterator[None]:
    """Each step exports one piece that the archive lacks. The tree must not change meanwhile."""
    path = list(node.lineage())[::-1]
    saved = archive.prefix(space, [token for above in path for token in above.tokens])
    pieces = []
    for piece, is_stored, handle in _wanted(saved, path):
        pieces.append(piece)
        if is_stored:
            continue
        if not saved.can_write(piece, urgent):
            return
        if piece.is_checkpoint:
            saved.write(piece, engine.export_checkpoint(handle))
        else:
            saved.write(piece, engine.export_kv(handle, range(piece.start, piece.end)))
        yield
    saved.keep(pieces, superseded=_superseded(saved, node))
    node.unsaved = False


def _wanted(saved: SavedPrefix, path: list[Node]) -> Iterator[_Wanted]:
    """KV is split at each saved checkpoint, since what follows may not match the next request."""
    last = path[-1]
    stops: dict[Node, PieceKind] = {}
    for node in path:
        if node.checkpoint and node.checkpoint.mark is Mark.SHARED:
            stops[node] = "shared"
            break
    stops.setdefault(last, "state")
    start = 0
    for stop, kind in stops.items():
        yield from _wanted_kv(saved, last.covering_sequence(), start, stop.end)
        if stop.checkpoint:
            piece = Piece(kind, stop.end, stop.end)
            last_block = block_starts(0, stop.end)[-1]
            yield _Wanted(piece, piece in saved.block(last_block), stop.checkpoint.handle)
        start = stop.end


def _wanted_kv(saved: SavedPrefix, sequence: int, start: int, end: int) -> Iterator[_Wanted]:
    for block in block_starts(start, end):
        reached = max(start, block)
        block_end = min(block + EXPORT_TOKENS, end)
        stored = [piece for piece in saved.block(block) if piece.end <= block_end]
        for piece in contiguous_kv(stored, reached):
            yield _Wanted(piece, is_stored=True, handle=sequence)
            reached = piece.end
        if reached < block_end:
            yield _Wanted(Piece("kv", reached, block_end), is_stored=False, handle=sequence)


def _superseded(saved: SavedPrefix, node: Node) -> list[Piece]:
    """After a whole reply, the next turn resumes at its end and needs no earlier `state`."""
    if not node.ends_turn:
        return []
    pieces = (piece for block in block_starts(0, node.end) for piece in saved.block(block))
    return [piece for piece in pieces if piece.kind == "state" and piece.end < node.end]
