"""The prefix tree: which computed states exist, which to resume from, and which to give up.

A leaf owns the sequence that holds the KV of its whole path, unless a running request has leased
it. An inner node finds its KV in any sequence below it, and may hold a recurrent checkpoint.
"""

import heapq
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain, count
from typing import NamedTuple

from ..engine import CacheFullError, Engine

_SUPERSEDED, _LASTING = range(2)  # the order of eviction; within each, the oldest first
# A short first request may be a title or the start of a chat. It seems some turns older than it
# is, and ages this many times as fast, so it goes before live conversations but after dead ones.
_ONE_OFF_HEAD_START, _ONE_OFF_AGEING = 64, 4
# A hybrid can shrink only to a checkpoint, so some are kept along each conversation. They stand
# this many times their own cost apart.
_MILESTONE_SPACING = 8


class Mark(Enum):
    """Why a checkpoint was placed. A later one of the same kind supersedes it, unless SHARED."""

    SHARED = auto()  # the end of the system prompt, or a fork
    SPAN = auto()
    PROMPT = auto()
    REPLY = auto()


@dataclass
class Checkpoint:
    handle: int
    mark: Mark
    used: int
    milestone: bool
    superseded: bool = False


@dataclass(eq=False)
class Node:
    parent: "Node | None"
    tokens: list[int]
    end: int  # tokens from the root, these included
    children: dict[int, "Node"] = field(default_factory=dict)
    sequence: int | None = None
    checkpoint: Checkpoint | None = None
    leases: list["Lease"] = field(default_factory=list)
    used: int = 0
    lasting: bool = False  # on the path of more than a short one-off request
    unsaved: bool = False  # a request ended here, and the archive has yet to get its state
    final: bool = False  # and its reply was whole, so the states before it are of no more use

    def lineage(self) -> Iterator["Node"]:
        node: Node | None = self
        while node:
            yield node
            node = node.parent


@dataclass(eq=False)
class Lease:
    """A running request's hold on a sequence, which has the KV of at least `node`'s path."""

    node: Node
    sequence: int
    began: int
    humble: bool = False  # its checkpoints evict nothing


class Match(NamedTuple):
    shared: int  # tokens in common with something cached
    resumable: int  # of those, how many need no computing


class Slide(NamedTuple):
    space: str
    tokens: list[int]  # a context that may be cached there
    ranges: list[range]  # the parts of it to keep


def common_prefix(a: list[int], b: list[int]) -> int:
    # Bisect with slice comparisons, which run at C speed.
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


class PrefixTree:
    """One radix tree per space (see `Prompt`), all under the engine's byte budget."""

    def __init__(self, engine: Engine, checkpoint_tokens: int) -> None:
        self._engine = engine
        self._recurrent = checkpoint_tokens > 0
        self._milestone_gap = _MILESTONE_SPACING * checkpoint_tokens
        self._roots: dict[str, Node] = {}
        self._clock = count(1)
        self.before_eviction: Callable[[str, Node], None] = lambda space, node: None

    def match(self, space: str, tokens: list[int]) -> Match:
        """Changes nothing. The last token is never resumable: its logits are needed."""
        node, shared = _descend(self._root(space), tokens[:-1])
        if not self._recurrent:
            return Match(shared, shared)
        ends = (n.end for n in node.lineage() if n.checkpoint and n.end <= shared)
        return Match(shared, next(ends, 0))

    def lease(self, space: str, prefix: list[int], capacity: int, evict: bool) -> Lease | None:
        """A sequence holding a resumable prefix, with room to grow; None if there is no room."""
        node = _split(*_descend(self._root(space), prefix))
        sequence = self._with_room(lambda: self._take_or_fork(node, capacity), node, evict)
        if sequence is None:
            return None
        self._touch(node)
        if node.checkpoint:
            node.checkpoint.used = next(self._clock)
            if node.children:
                node.checkpoint.mark, node.checkpoint.superseded = Mark.SHARED, False
        node.leases.append(Lease(node, sequence, node.end))
        return node.leases[-1]

    def slide(self, slide: Slide, space: str, capacity: int) -> bool:
        """Start a new tree with what is cached of the slide's ranges, if there is room."""
        node = _split(*_descend(self._root(slide.space), slide.tokens))
        ranges = [range(r.start, min(r.stop, node.end)) for r in slide.ranges]
        tokens = [token for r in ranges for token in slide.tokens[r.start : r.stop]]
        if not tokens:
            return False
        sequence = self._with_room(
            lambda: self._engine.slide(source_of(node), list(filter(None, ranges)), capacity), node
        )
        if sequence is not None:
            self._roots = {key: r for key, r in self._roots.items() if r.children or r.leases}
            root = self._root(space)
            root.children[tokens[0]] = Node(root, tokens, len(tokens), sequence=sequence)
            self._touch(root.children[tokens[0]], lasting=True)
        return sequence is not None

    def grow(self, lease: Lease, capacity: int) -> bool:
        def reserve() -> int:
            self._engine.reserve(lease.sequence, capacity)
            return lease.sequence

        return self._with_room(reserve) is not None

    def advance(self, lease: Lease, tokens: list[int]) -> None:
        """Publish that the lease has computed `tokens`, which go on from its node's path."""
        old = lease.node
        if len(tokens) <= old.end:
            return
        node = _split(*_descend(old, tokens))
        if node.end < len(tokens):
            if node.sequence is not None:  # the lease's own sequence now covers this leaf
                self._engine.release(node.sequence)
                node.sequence = None
            rest = tokens[node.end :]
            plain = node.leases == [lease] and not node.children and not node.checkpoint
            if plain and node.end > lease.began:
                node.tokens += rest
                node.end = len(tokens)
            else:
                node.children[rest[0]] = Node(node, rest, len(tokens))
                node = node.children[rest[0]]
        old.leases.remove(lease)
        node.leases.append(lease)
        lease.node = node

    def checkpoint(self, lease: Lease, lane: int, mark: Mark) -> None:
        """Save the lane's state, which must stand at the lease's node, if there can be room."""
        node = lease.node
        if node.checkpoint or not node.parent:
            return
        above = [(n.end, n.checkpoint) for n in node.lineage() if n.checkpoint]
        for _, older in above:
            older.superseded |= older.mark is mark and mark is not Mark.SHARED
        milestone = all(node.end - end >= self._milestone_gap for end, c in above if c.milestone)
        self._touch(node)
        handle = self._with_room(lambda: self._engine.checkpoint(lane), evict=not lease.humble)
        if handle is not None:
            node.checkpoint = Checkpoint(handle, mark, next(self._clock), milestone)

    def close(self, lease: Lease, lasting: bool, save_up_to: int, final: bool) -> None:
        """End a lease, leaving what it published in the cache."""
        self._touch(lease.node, lasting)
        lease.node.leases.remove(lease)
        resumable = (n for n in lease.node.lineage() if n.checkpoint or not self._recurrent)
        if newest := next((n for n in resumable if 0 < n.end <= save_up_to), None):
            for node in newest.lineage() if final else ():
                node.unsaved = False
            newest.unsaved, newest.final = True, final
        self._bequeath(lease.sequence, lease.node)

    def unsaved(self) -> list[tuple[str, Node]]:
        """With their spaces, the most worth keeping first."""
        nodes = sorted((n for n in self.nodes() if n.unsaved), key=lambda n: (-n.lasting, -n.used))
        return [(self._space_of(node), node) for node in nodes]

    def evictions(self, spare: Node | None = None) -> Iterator[None]:
        """Each step gives up the thing least worth keeping, until only leases and `spare` are left.

        The tree must not change in other ways between steps.
        """
        now = next(self._clock)
        heap = [
            (_worth(n, now), id(n), n)
            for n in self.nodes()
            if _holds_something(n) and n is not spare
        ]
        heapq.heapify(heap)
        while heap:
            worth, _, node = heapq.heappop(heap)
            if not _holds_something(node) or worth != _worth(node, now):
                continue  # it has since inherited a sequence, and stands in the heap again
            if node.unsaved and node.lasting:
                self.before_eviction(self._space_of(node), node)
            node.unsaved = False
            if node.checkpoint:
                self._engine.release(node.checkpoint.handle)
                node.checkpoint = None
            if (sequence := node.sequence) is not None:
                node.sequence = None
                heir = self._bequeath(sequence, node if node.leases else _detach(node))
                if heir and heir is not spare:
                    heapq.heappush(heap, (_worth(heir, now), id(heir), heir))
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

    def _touch(self, node: Node, lasting: bool = False) -> None:
        now = next(self._clock)
        for above in node.lineage():
            above.used = now
            above.lasting |= lasting

    def _with_room(
        self, attempt: Callable[[], int], spare: Node | None = None, evict: bool = True
    ) -> int | None:
        for _ in chain([None], self.evictions(spare) if evict else ()):
            with suppress(CacheFullError):
                return attempt()
        return None

    def _take_or_fork(self, node: Node, capacity: int) -> int:
        if not node.parent:
            return self._engine.open(None, 0, capacity)
        if (sequence := node.sequence) is not None:  # a conversation goes on: no copy
            self._engine.reserve(sequence, capacity)
            node.sequence = None
            return sequence
        return self._engine.open(source_of(node), node.end, capacity)

    def _bequeath(self, sequence: int, node: Node) -> Node | None:
        """Hand a sequence to the deepest node on this path that needs one, or release it."""
        while node.parent and not node.children and not node.leases and node.sequence is None:
            if node.checkpoint or not self._recurrent:
                self._engine.trim(sequence, node.end)
                node.sequence = sequence
                return node
            node = _detach(node)  # KV past the last checkpoint can never be resumed
        self._engine.release(sequence)
        return None


def source_of(node: Node) -> int:
    """A sequence that has the KV of the node's path."""
    while node.sequence is None and not node.leases:
        node = next(iter(node.children.values()))
    return node.leases[0].sequence if node.sequence is None else node.sequence


def _holds_something(node: Node) -> bool:
    return node.sequence is not None or node.checkpoint is not None


def _worth(node: Node, now: int) -> tuple[int, int, int]:
    """The lowest goes first. On one path that is the deepest, so it shrinks from its end."""
    saved = node.checkpoint
    if saved and node.sequence is None and not saved.milestone:
        return _SUPERSEDED if saved.superseded else _LASTING, saved.used, -node.end
    if node.sequence is not None and not node.lasting:
        return _LASTING, now - _ONE_OFF_AGEING * (now - node.used + _ONE_OFF_HEAD_START), -node.end
    return _LASTING, node.used, -node.end


def _descend(node: Node, tokens: list[int]) -> tuple[Node, int]:
    """Follow `tokens` down from `node`: the last node entered, and how many tokens matched."""
    while node.end < len(tokens) and (child := node.children.get(tokens[node.end])):
        rest = tokens[node.end : child.end]
        if rest != child.tokens:
            return child, node.end + common_prefix(rest, child.tokens)
        node = child
    return node, node.end


def _split(node: Node, end: int) -> Node:
    """The node that ends at `end`, cut from the start of `node` if need be."""
    if end == node.end or not node.parent:
        return node
    cut = end - node.parent.end
    upper = Node(node.parent, node.tokens[:cut], end, used=node.used, lasting=node.lasting)
    node.parent.children[node.tokens[0]] = upper
    node.parent, node.tokens = upper, node.tokens[cut:]
    upper.children[node.tokens[0]] = node
    return upper


def _detach(leaf: Node) -> Node:
    assert leaf.parent
    del leaf.parent.children[leaf.tokens[0]]
    return leaf.parent
