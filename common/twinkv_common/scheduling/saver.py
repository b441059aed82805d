"""Saves states before they are evicted, a little in each step, so that no reply has to pause."""

from collections.abc import Iterator

from ..cache.archive import Archive, Piece
from ..cache.nodes import Node
from ..cache.saving import save
from ..cache.tree import PrefixTree
from ..engine import EXPORT_TOKENS, Engine
from ..model.sizing import Limits

_HEADROOM = 0.25  # the share of the cache that is kept either free, or evictable with no wait


class Saver:
    """Only the scheduler uses it, on the device thread."""

    def __init__(self, engine: Engine, limits: Limits, tree: PrefixTree, archive: Archive) -> None:
        self._engine = engine
        self._limits = limits
        self._tree = tree
        self._archive = archive
        self._node: Node | None = None  # whose state is being saved
        self._steps: Iterator[Piece] = iter(())

    @property
    def has_work(self) -> bool:
        return self._node is not None or self._next_node() is not None

    def step(self) -> None:
        """Export one piece. While memory is awaited, export as many tokens as a step prefills."""
        if self._tree.awaited_save:
            pieces = max(self._limits.chunk // EXPORT_TOKENS, 1)
        elif self._archive.is_behind:
            return
        else:
            pieces = 1
        while pieces:
            if not self._node or not self._node.delays_eviction:
                self._node = self._next_node()
                if not self._node:
                    return
                self._steps = self._save(self._node, urgent=True)
            piece = next(self._steps, None)
            if piece is None:
                self._node.delays_eviction = False  # it is saved, or the archive will not have it
            elif piece.is_checkpoint:
                return  # it is as large as thousands of tokens
            else:
                pieces -= 1

    def save_all(self) -> Iterator[Piece]:
        """Each step exports one piece. The tree must not change between steps."""
        for node in self._tree.unsaved():
            yield from self._save(node, urgent=False)

    def clear(self) -> None:
        self._node = None

    def _next_node(self) -> Node | None:
        if self._tree.awaited_save:
            return self._tree.awaited_save
        free = 1 - self._engine.used_bytes() / self._limits.cache_bytes
        if free >= _HEADROOM:
            return None
        return self._tree.next_unsaved_victim(int((_HEADROOM - free) * self._limits.cache_tokens))

    def _save(self, node: Node, urgent: bool) -> Iterator[Piece]:
        tokens = self._limits.checkpoint_tokens
        return save(self._engine, self._archive, node, checkpoint_tokens=tokens, urgent=urgent)
