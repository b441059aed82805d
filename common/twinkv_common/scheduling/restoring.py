"""Brings a saved state from the archive into a lane, one piece at a time."""

from ..cache.archive import Archive, Piece, Reading, restorable_pieces
from ..cache.prompt import Prompt
from ..engine import Engine
from ..model.sizing import Limits
from .lengths import reusable_length


class Restore:
    """One restore in progress. The device thread uses it, while other threads read its files."""

    def __init__(self, reading: Reading, start: int, end: int) -> None:
        self._reading = reading
        self.position = start  # how far the lane's KV has come
        self.end = end

    @staticmethod
    def find(
        archive: Archive, limits: Limits, prompt: Prompt, tokens: list[int], start: int
    ) -> "Restore | None":
        """A restore that goes on from the `start` tokens in memory, if the archive has more."""
        limit = reusable_length(limits, len(tokens) - 1)
        if prompt.slid or limit <= start:
            return None
        saved = archive.prefix(prompt.space, tokens)
        pieces = restorable_pieces(saved, start, limit, needs_checkpoint=limits.has_checkpoints)
        if not pieces:
            return None
        end = reusable_length(limits, pieces[-1].end)
        if end <= start:
            return None
        needed = [piece for piece in pieces if piece.is_checkpoint or piece.start < end]
        return Restore(saved.read(needed), start, end)

    def load_next(self, engine: Engine, lane: int, wait: bool) -> Piece | None:
        """Give the lane the next piece, if that has been read. Raises `LostPieceError`."""
        loaded = self._reading.next(wait)
        if not loaded:
            return None
        piece, arrays = loaded
        if piece.is_checkpoint:
            engine.restore_checkpoint(lane, arrays)
            return piece
        # Pieces may overlap, and the last may run past the checkpoint.
        end = min(piece.end, self.end)
        engine.restore_kv(lane, arrays, range(self.position - piece.start, end - piece.start))
        self.position = end
        return piece

    def close(self) -> None:
        self._reading.close()
