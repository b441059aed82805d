"""The prefix tree: which computed states exist, which to resume from, and which to give up."""

import heapq
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from ..engine import CacheFullError, Engine
from .eviction import eviction_key
from .nodes import Checkpoint, Lease, Node, descend, split_at_match
from .prompt import Mark, Slide

# A model with checkpoints can shrink only to one of them, so some are kept all along each
# conversation. These milestones stand this many times their own cost apart.
_MILESTONE_SPACING = 8


class Match(NamedTuple):
    shared: int  # tokens in common with something cached
    resumable: int  # of those, how many need no computing


class PrefixTree:
    """One radix tree for each space (see `Prompt`), all under the engine's byte budget.

    Only the device thread uses it. `save` is called with a space and a node before a state that
    is worth saving is evicted.
    """

    def __init__(
        self, engine: Engine, checkpoint_tokens: int, save: Callable[[str, Node], None]
    ) -> None:
        self._engine = engine
        self._save = save
        self._needs_checkpoints = checkpoint_tokens > 0
        self._milestone_gap = _MILESTONE_SPACING * checkpoint_tokens
        self._roots: dict[str, Node] = {}
        self._clock = count(1)

    def match(self, space: str, tokens: list[int]) -> Match:
        """Changes nothing. The last token is never resumable, since its logits are needed."""
        node, shared = descend(self._root(space), tokens[:-1])
        if not self._needs_checkpoints:
            return Match(shared, shared)
        for above in node.lineage():
            if above.checkpoint and above.end <= shared:
                return Match(shared, above.end)
        return Match(shared, 0)

    def lease(self, space: str, prefix: list[int], capacity: int, may_evict: bool) -> Lease | None:
        """A sequence that holds a resumable prefix and can grow to `capacity`, if memory allows."""
        node = split_at_match(self._root(space), prefix)
        sequence = self._allocate(
            lambda: self._take_or_fork(node, capacity), spare=node, may_evict=may_evict
        )
        if sequence is None:
            return None
        self._touch(node)
        if node.checkpoint:
            node.checkpoint.last_used = next(self._clock)
            if node.children:  # requests part here, so more may resume from it
                node.checkpoint.mark = Mark.SHARED
                node.checkpoint.superseded = False
        lease = Lease(node, sequence, start=node.end)
        node.leases.append(lease)
        return lease

    def slide(self, slide: Slide, space: str, capacity: int) -> bool:
        """Start a new tree with what is cached of the slide's ranges. Returns whether it did."""
        node = split_at_match(self._root(slide.space), slide.tokens)
        cached = [range(kept.start, min(kept.stop, node.end)) for kept in slide.ranges]
        ranges = [kept for kept in cached if kept]
        if not ranges:
            return False
        sequence = self._allocate(
            lambda: self._engine.slide(node.covering_sequence(), ranges, capacity), spare=node
        )
        if sequence is None:
            return False
        # Each slide makes a space, so the empty ones would pile up.
        self._roots = {
            name: root for name, root in self._roots.items() if root.children or root.leases
        }
        tokens = [token for kept in ranges for token in slide.tokens[kept.start : kept.stop]]
        leaf = self._root(space).add_child(tokens)
        leaf.sequence = sequence
        self._touch(leaf, lasting=True)
        return True

    def grow(self, lease: Lease, capacity: int) -> bool:
        """Reserve more for a lease, evicting as needed. Returns whether there was enough."""

        def reserve() -> int:
            self._engine.reserve(lease.sequence, capacity)
            return lease.sequence

        return self._allocate(reserve) is not None

    def advance(self, lease: Lease, tokens: list[int]) -> None:
        """Publish that the lease has computed `tokens`, which go on from its node's path."""
        if len(tokens) <= lease.node.end:
            return
        node = split_at_match(lease.node, tokens)
        if node.end < len(tokens):
            if node.sequence is not None:  # the lease's own sequence covers this leaf too
                self._engine.release(node.sequence)
                node.sequence = None
            rest = tokens[node.end :]
            is_own_leaf = node.leases == [lease] and node.end > lease.start and not node.children
            if is_own_leaf and not node.checkpoint:
                node.tokens += rest
                node.end = len(tokens)
            else:
                node = node.add_child(rest)
        lease.node.leases.remove(lease)
        node.leases.append(lease)
        lease.node = node

    def checkpoint(self, lease: Lease, lane: int, mark: Mark) -> None:
        """Freeze the lane's state, which must stand at the lease's node, if memory allows."""
        node = lease.node
        if node.checkpoint or not node.parent:
            return
        is_milestone = True
        for above in node.lineage():
            older = above.checkpoint
            if not older:
                continue
            if older.mark is mark and mark is not Mark.SHARED:
                older.superseded = True
            if older.milestone and node.end - above.end < self._milestone_gap:
                is_milestone = False
        self._touch(node)
        handle = self._allocate(lambda: self._engine.checkpoint(lane), may_evict=lease.may_evict)
        if handle is not None:
            node.checkpoint = Checkpoint(handle, mark, next(self._clock), is_milestone)

    def close(self, lease: Lease, *, lasting: bool, save_up_to: int, ends_turn: bool) -> None:
        """End a lease, and leave what it published in the cache.

        The last state that can be resumed within `save_up_to` tokens is queued for the archive.
        """
        self._touch(lease.node, lasting)
        lease.node.leases.remove(lease)
        for node in lease.node.lineage():
            if self._is_resumable(node) and 0 < node.end <= save_up_to:
                if ends_turn:
                    for above in node.lineage():
                        above.unsaved = False
                node.unsaved = True
                node.ends_turn = ends_turn
                break
        self._transfer_sequence(lease.sequence, lease.node)

    def unsaved(self) -> list[tuple[str, Node]]:
        """The nodes that the archive lacks, with their spaces, the most worth keeping first."""
        nodes = [node for node in self.nodes() if node.unsaved]
        nodes.sort(key=lambda node: (node.lasting, node.last_used), reverse=True)
        return [(self._space_of(node), node) for node in nodes]

    def evictions(self, spare: Node | None = None) -> Iterator[None]:
        """Each step evicts the state least worth keeping, until only leases and `spare` are left.

        The tree must not change in other ways between steps.
        """
        now = next(self._clock)
        candidates = (node for node in self.nodes() if node.holds_memory and node is not spare)
        heap = [(eviction_key(node, now), id(node), node) for node in candidates]
        heapq.heapify(heap)
        while heap:
            key, _, node = heapq.heappop(heap)
            if not node.holds_memory or key != eviction_key(node, now):
                continue  # the node has since received a sequence, and is in the heap again
            receiver = self._evict(node)
            if receiver and receiver is not spare:
                heapq.heappush(heap, (eviction_key(receiver, now), id(receiver), receiver))
            yield

    def clear(self) -> None:
        """Forget everything without calling the engine, which has lost it."""
        self._roots.clear()

    def nodes(self) -> Iterator[Node]:
        stack = list(self._roots.values())
        while stack:
            node = stack.pop()
            stack += node.children.values()
            yield node

    def _root(self, space: str) -> Node:
        return self._roots.setdefault(space, Node(None, [], 0))

    def _space_of(self, node: Node) -> str:
        *_, root = node.lineage()
        return next(space for space, candidate in self._roots.items() if candidate is root)

    def _is_resumable(self, node: Node) -> bool:
        return node.checkpoint is not None or not self._needs_checkpoints

    def _touch(self, node: Node, lasting: bool = False) -> None:
        now = next(self._clock)
        for above in node.lineage():
            above.last_used = now
            if lasting:
                above.lasting = True

    def _allocate(
        self, attempt: Callable[[], int], spare: Node | None = None, may_evict: bool = True
    ) -> int | None:
        """Repeat an engine call, with one eviction after each refusal. None if it never fits."""
        with suppress(CacheFullError):
            return attempt()
        if may_evict:
            for _ in self.evictions(spare):
                with suppress(CacheFullError):
                    return attempt()
        return None

    def _take_or_fork(self, node: Node, capacity: int) -> int:
        if not node.parent:
            return self._engine.open(None, 0, capacity)
        sequence = node.sequence
        if sequence is None:
            return self._engine.open(node.covering_sequence(), node.end, capacity)
        # A conversation that goes on from its leaf takes that sequence, so nothing is copied.
        self._engine.reserve(sequence, capacity)
        node.sequence = None
        return sequence

    def _evict(self, node: Node) -> Node | None:
        """Free what a node holds. Returns the ancestor that received its sequence, if one did."""
        if node.unsaved and node.lasting:
            self._save(self._space_of(node), node)
        node.unsaved = False
        if node.checkpoint:
            self._engine.release(node.checkpoint.handle)
            node.checkpoint = None
        sequence = node.sequence
        if sequence is None:
            return None
        node.sequence = None
        if not node.leases:
            node = node.detach()
        return self._transfer_sequence(sequence, node)

    def _transfer_sequence(self, sequence: int, node: Node) -> Node | None:
        """Hand a sequence to the deepest node on this path that needs one, or release it."""
        while node.parent and not node.children and not node.leases and node.sequence is None:
            if self._is_resumable(node):
                self._engine.trim(sequence, node.end)
                node.sequence = sequence
                return node
            node = node.detach()  # KV past the last checkpoint can never be resumed
        self._engine.release(sequence)
        return None
