"""Which of a conversation's states go to the archive, and which stay there.

All its KV is saved. A checkpoint costs thousands of tokens of KV, so only those are that memory
would keep longest: the shared ones, the major milestones, and those that no turn has superseded.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from ..engine import EXPORT_TOKENS, Engine
from .archive import Archive, Piece, SavedPrefix, block_starts, contiguous_kv
from .checkpoints import milestone_gap
from .nodes import Milestone, Node
from .prompt import Mark

# To be written, a checkpoint must spare at least one part in this many of its own cost.
_WORTH_WRITING = 4
# So many of the newest stay in any case, as the last few turns may all be a side conversation.
_RECENT_CHECKPOINTS = 6
# The share that one conversation may take. Past the quota, its end would push out its own start.
_MOST_OF_QUOTA = 0.9


class _Wanted(NamedTuple):
    piece: Piece
    node: Node  # which has the checkpoint, or whose path has the KV
    is_stored: bool


def save(
    engine: Engine, archive: Archive, node: Node, *, checkpoint_tokens: int, urgent: bool
) -> Iterator[Piece]:
    """Each step exports one piece that the archive lacks. It ends early if the archive refuses.

    The tree may change between steps, for as long as the node is `unsaved`.
    """
    path = list(node.lineage())[::-1]
    tokens: list[int] = []
    for above in path:
        tokens += above.tokens
    saved = archive.prefix(node.space, tokens)
    pieces = []
    for piece, owner, is_stored in list(_wanted(saved, path, checkpoint_tokens)):
        if piece.is_checkpoint and not owner.checkpoint:
            continue  # it was evicted between steps
        pieces.append(piece)
        if is_stored:
            continue
        fits = piece.end + checkpoint_tokens < _MOST_OF_QUOTA * archive.quota_tokens
        if not fits or not saved.can_write(piece, urgent):
            return
        if piece.is_checkpoint and owner.checkpoint:
            arrays = engine.export_checkpoint(owner.checkpoint.handle)
        else:
            arrays = engine.export_kv(owner.covering_sequence(), range(piece.start, piece.end))
        saved.write(piece, arrays)
        yield piece
    stored = _stored_checkpoints(saved, len(tokens)) if checkpoint_tokens else []
    lasting = _lasting(stored, checkpoint_tokens)
    superseded = []
    if node.ends_turn:
        staying = {*pieces, *lasting, *stored[-_RECENT_CHECKPOINTS:]}
        superseded = [piece for piece in stored if piece not in staying]
    saved.keep(list(dict.fromkeys(pieces + lasting)), superseded)
    node.mark_saved()


def _wanted(saved: SavedPrefix, path: list[Node], checkpoint_tokens: int) -> Iterator[_Wanted]:
    """KV is split at each saved checkpoint, since what follows may not match the next request."""
    lasting = _lasting(_stored_checkpoints(saved, path[-1].end), checkpoint_tokens)
    start = 0
    for stop in _stops(path, lasting, checkpoint_tokens):
        yield from _wanted_kv(saved, path[-1], start, stop.end)
        if stop.checkpoint:
            piece = Piece("state", stop.end, stop.end)
            if stop.checkpoint.mark is Mark.SHARED:
                piece = piece._replace(kind="shared")
            last_block = block_starts(0, stop.end)[-1]
            yield _Wanted(piece, stop, is_stored=piece in saved.block(last_block))
        start = stop.end


def _stops(path: list[Node], lasting: list[Piece], checkpoint_tokens: int) -> Iterator[Node]:
    """The nodes whose checkpoints are worth writing, and the last node in any case."""
    least_gain = checkpoint_tokens // _WORTH_WRITING
    gap = milestone_gap(Milestone.MAJOR, checkpoint_tokens)
    ends = [piece.end for piece in lasting]
    previous = 0
    previous_shared = 0  # a shared one outlives the others, so only its like make it needless
    for node in path[:-1]:
        checkpoint = node.checkpoint
        if not checkpoint:
            continue
        if checkpoint.mark is Mark.SHARED:
            if node.end - previous_shared < least_gain:
                continue
            previous_shared = node.end
        elif node.end - previous < least_gain:
            continue
        elif checkpoint.superseded:
            if checkpoint.milestone is not Milestone.MAJOR:
                continue
            near = ends[bisect_right(ends, node.end - gap) : bisect_left(ends, node.end + gap)]
            if any(end != node.end for end in near):
                continue
        previous = node.end
        yield node
    yield path[-1]


def _wanted_kv(saved: SavedPrefix, owner: Node, start: int, end: int) -> Iterator[_Wanted]:
    for block in block_starts(start, end):
        reached = max(start, block)
        block_end = min(block + EXPORT_TOKENS, end)
        stored = saved.block(block)
        # A piece that runs past a checkpoint serves only the requests that go on the same way.
        within = [piece for piece in stored if piece.end <= block_end]
        for piece in contiguous_kv(within, reached):
            yield _Wanted(piece, owner, is_stored=True)
            reached = piece.end
        if reached < block_end:
            yield _Wanted(Piece("kv", reached, block_end), owner, is_stored=False)


def _stored_checkpoints(saved: SavedPrefix, length: int) -> list[Piece]:
    pieces = (piece for block in block_starts(0, length) for piece in saved.block(block))
    return sorted((piece for piece in pieces if piece.is_checkpoint), key=lambda piece: piece.end)


def _lasting(stored: list[Piece], checkpoint_tokens: int) -> list[Piece]:
    """The first checkpoint, the shared ones, and those that stand as far apart as milestones."""
    gap = milestone_gap(Milestone.MAJOR, checkpoint_tokens)
    lasting: list[Piece] = []
    previous = 0
    for piece in stored:
        if piece.kind == "shared" or not lasting or piece.end - previous >= gap:
            lasting.append(piece)
            previous = piece.end
    return lasting
