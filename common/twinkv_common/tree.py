"""The prefix tree: which computed states exist, which to resume from, and which to give up.

A leaf owns the sequence that holds the KV of its whole path, unless a running request has leased
it. An inner node finds its KV in any sequence below it, and may hold a recurrent checkpoint.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from typing import NamedTuple

from .engine import CacheFullError, Engine

_SUPERSEDED, _ONE_OFF, _LASTING = range(3)  # the order of eviction; within each, the oldest first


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


class Match(NamedTuple):
    shared: int  # tokens in common with something cached
    resumable: int  # of those, how many need no computing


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
    """One radix tree per tenant, all under the engine's byte budget."""

    def __init__(self, engine: Engine, recurrent: bool) -> None:
        self._engine = engine
        self._recurrent = recurrent
        self._roots: dict[str, Node] = {}
        self._clock = count(1)

    def match(self, tenant: str, tokens: list[int]) -> Match:
        """Changes nothing. The last token is never resumable: its logits are needed."""
        node, shared = _descend(self._root(tenant), tokens[:-1])
        if not self._recurrent:
            return Match(shared, shared)
        ends = (n.end for n in node.lineage() if n.checkpoint and n.end <= shared)
        return Match(shared, next(ends, 0))

    def lease(self, tenant: str, prefix: list[int], capacity: int, evict: bool) -> Lease | None:
        """A sequence holding a resumable prefix, with room to grow; None if there is no room."""
        node = _split(*_descend(self._root(tenant), prefix))
        while True:
            try:
                sequence = self._take_or_fork(node, capacity)
                break
            except CacheFullError:
                if not (evict and self.evict(spare=node)):
                    return None
        if node.checkpoint:
            node.checkpoint.used = next(self._clock)
            if node.children:
                node.checkpoint.mark, node.checkpoint.superseded = Mark.SHARED, False
        node.leases.append(Lease(node, sequence, node.end))
        return node.leases[-1]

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
        if mark is not Mark.SHARED:
            for above in node.lineage():
                if above.checkpoint and above.checkpoint.mark is mark:
                    above.checkpoint.superseded = True
        while True:
            try:
                node.checkpoint = Checkpoint(self._engine.checkpoint(lane), mark, next(self._clock))
                return
            except CacheFullError:
                if not self.evict():
                    return

    def close(self, lease: Lease, lasting: bool) -> None:
        """End a lease, leaving what it published in the cache."""
        now = next(self._clock)
        for node in lease.node.lineage():
            node.used = now
            node.lasting |= lasting
        lease.node.leases.remove(lease)
        self._bequeath(lease.sequence, lease.node)

    def evict(self, spare: Node | None = None) -> bool:
        """Give up the one thing least worth keeping. False if only leases and `spare` are left."""
        victims: list[tuple[int, int, Node]] = []
        for node in self.nodes():
            if node is spare:
                continue
            if node.sequence is not None:
                victims.append((_LASTING if node.lasting else _ONE_OFF, node.used, node))
            elif saved := node.checkpoint:
                victims.append((_SUPERSEDED if saved.superseded else _LASTING, saved.used, node))
        if not victims:
            return False
        *_, node = min(victims, key=lambda victim: victim[:2])
        if node.checkpoint:
            self._engine.release(node.checkpoint.handle)
            node.checkpoint = None
        if (sequence := node.sequence) is not None:
            node.sequence = None
            self._bequeath(sequence, node if node.leases else _detach(node))
        return True

    def clear(self) -> None:
        """Forget everything without calling the engine, which has lost it."""
        self._roots.clear()

    def nodes(self) -> Iterator[Node]:
        stack = list(self._roots.values())
        while stack:
            node = stack.pop()
            stack += node.children.values()
            yield node

    def _root(self, tenant: str) -> Node:
        return self._roots.setdefault(tenant, Node(None, [], 0))

    def _take_or_fork(self, node: Node, capacity: int) -> int:
        if not node.parent:
            return self._engine.open(None, 0, capacity)
        if (sequence := node.sequence) is not None:  # a conversation goes on: no copy
            self._engine.reserve(sequence, capacity)
            node.sequence = None
            return sequence
        below = node
        while below.sequence is None and not below.leases:
            below = next(iter(below.children.values()))
        source = below.leases[0].sequence if below.sequence is None else below.sequence
        return self._engine.open(source, node.end, capacity)

    def _bequeath(self, sequence: int, node: Node) -> None:
        """Hand a sequence to the deepest node on this path that needs one, or release it."""
        while node.parent and not node.children and not node.leases and node.sequence is None:
            if node.checkpoint or not self._recurrent:
                self._engine.trim(sequence, node.end)
                node.sequence = sequence
                return
            node = _detach(node)  # KV past the last checkpoint can never be resumed
        self._engine.release(sequence)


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
