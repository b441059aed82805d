"""The ledger: which tokens were really in the context after each reply.

A record is found by the key of its reply's link. It *covers* a request if it holds every span and
all the reasoning that the request has, in the same order. What it holds beyond that is *hidden*.
A *place* is a position in the chain of links.
"""

import threading
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from ..tokens import common_prefix
from .visible import Link

_DEFAULT_MAX_BYTES = 256 << 20
_LINK_BYTES = 512  # a link's Python objects and index entries, roughly
# Requests that look alike may differ in spans or in reasoning. The newest so many stay on record.
_MOST_RECORDS_PER_KEY = 16
# A revision keeps alive what it replaced. Past so many times its own length, it starts afresh.
_MOST_LINEAGE_GROWTH = 4


class Carryover(NamedTuple):
    """What a conversation hands on to its next turn, besides tokens."""

    space: str = ""  # as in `Prompt`
    cut: frozenset[int] = frozenset()  # the places that a context shift has dropped
    next_cut: frozenset[int] | None = None  # the cut whose state is being prepared
    epoch: int = 0  # how many engine failures came before


@dataclass(frozen=True, eq=False)
class Record:
    """A context after one reply. It stores only what it adds to its parent.

    A record that continues its parent keeps all its tokens, and all its links but the reply's,
    which comes again with the spans that followed it. A *revision* was rendered afresh, and keeps
    less. It never changes, so any thread may read it.
    """

    parent: "Record | None"
    kept_links: int  # how many of the parent's come before `new_links`
    kept_tokens: int
    new_links: tuple[Link, ...]
    new_tokens: "array[int]"
    # How many of the context's tokens the model consumed. A truncated reply's last is not one.
    computed: int
    carryover: Carryover

    @property
    def reply(self) -> Link:
        return self.new_links[-1]

    @property
    def length(self) -> int:
        """The number of tokens in the whole context."""
        return self.kept_tokens + len(self.new_tokens)

    @property
    def reply_place(self) -> int:
        return self.kept_links + len(self.new_links) - 1

    @property
    def is_revision(self) -> bool:
        if not self.parent:
            return False
        return (self.kept_links, self.kept_tokens) != (self.parent.reply_place, self.parent.length)

    @property
    def nbytes(self) -> int:
        """The memory that it takes without its ancestors."""
        return len(self.new_tokens) * self.new_tokens.itemsize + len(self.new_links) * _LINK_BYTES

    def lineage(self) -> Iterator["Record"]:
        """This record, then its parent, and so on."""
        record: Record | None = self
        while record:
            yield record
            record = record.parent

    def links(self) -> list[Link]:
        """The whole chain."""
        links: list[Link] = []
        for record in reversed(list(self.lineage())):
            links[record.kept_links :] = record.new_links
        return links

    def tokens(self) -> list[int]:
        """The whole context."""
        tokens = array("i")
        for record in reversed(list(self.lineage())):
            tokens[record.kept_tokens :] = record.new_tokens
        return tokens.tolist()


class Lookup(NamedTuple):
    record: Record | None = None  # the longest one that covers the request
    reply: Link | None = None  # the request's link for that record's reply
    hides_at: Link | None = None  # the request's first link at which the record hides something
    reason: str | None = None  # why no longer record was taken


class RecordStore(Protocol):
    """Keeps records past the ledger's budget and the process's life."""

    def save(self, record: Record) -> None:
        """Must not wait for a disk."""

    def discard(self, record: Record) -> None:
        """Other records have taken this one's place. Must not wait for a disk."""

    def load(self, keys: Iterable[bytes], space: str) -> list[Record]:
        """The records of the first of these reply keys that has any, oldest first, in `space`."""


class Ledger:
    """The records, within a byte budget. The least recently used go first.

    Several threads may call it at once. `find` may read the disk, so it belongs on the thread pool.
    """

    def __init__(
        self, max_bytes: int = _DEFAULT_MAX_BYTES, store: RecordStore | None = None
    ) -> None:
        self.nbytes = 0
        self._max_bytes = max_bytes
        self._store = store
        self._lock = threading.Lock()
        self._by_key: dict[bytes, list[Record]] = {}  # by their reply's key, oldest first
        # Each record in memory is in one of these two. Only evicting a leaf frees any memory.
        self._leaves: OrderedDict[Record, None] = OrderedDict()  # least recently used first
        self._children: Counter[Record] = Counter()
        self._known_keys: Counter[bytes] = Counter()  # of every link of every record

    def find(self, links: Sequence[Link], space: str = "") -> Lookup:
        """The longest record that covers a request."""
        self._load_longest(links, space)
        with self._lock:
            reason = self._explain_unknown_history(links)
            for place in reversed(range(len(links))):
                records = self._by_key.get(links[place].key)
                if not records:
                    continue
                found = _choose(records, links[: place + 1])
                if found.record:
                    return found._replace(reason=reason)
                reason = found.reason
            return Lookup(reason=reason)

    def add(
        self,
        parent: Record | None,
        links: Sequence[Link],
        tokens: Sequence[int],
        computed: int,
        carryover: Carryover,
    ) -> None:
        """Record a context. `links` and `tokens` are whole, and start with those of `parent`."""
        if parent:
            kept_links = parent.reply_place
            kept_tokens = parent.length
            # The context holds the parent's reply as sampled, whatever the request left of it.
            reply = replace(parent.reply, trailing_digests=links[kept_links].trailing_digests)
            new_links = (reply, *links[kept_links + 1 :])
        else:
            parent, kept_links, kept_tokens = self._find_base(links, tokens)
            new_links = tuple(links[kept_links:])
        record = Record(
            parent=parent,
            kept_links=kept_links,
            kept_tokens=kept_tokens,
            new_links=new_links,
            new_tokens=array("i", tokens[kept_tokens:]),
            computed=computed,
            carryover=carryover,
        )
        if self._store:
            self._store.save(record)  # before the records that it displaces are discarded
        self._insert(record)

    def _find_base(self, links: Sequence[Link], tokens: Sequence[int]) -> "_Base":
        """What a context that was rendered afresh can share with its conversation's last record."""
        with self._lock:
            known = (link.key for link in reversed(links[:-1]) if link.key in self._by_key)
            key = next(known, None)
            if key is None:
                return _Base()
            record = self._by_key[key][-1]
        stored_tokens = sum(len(ancestor.new_tokens) for ancestor in record.lineage())
        if stored_tokens > _MOST_LINEAGE_GROWTH * len(tokens):
            return _Base()
        kept_links = 0
        for held, sent in zip(record.links()[:-1], links, strict=False):
            if _content(held) != _content(sent):
                break
            kept_links += 1
        return _Base(record, kept_links, common_prefix(record.tokens(), list(tokens)))

    def _load_longest(self, links: Sequence[Link], space: str) -> None:
        """Bring in the stored records of the latest reply that has any, unless memory has them."""
        if not self._store:
            return
        keys = []
        for link in reversed(links):
            if link.key in self._by_key:
                break
            if link.is_reply:
                keys.append(link.key)
        for record in self._store.load(keys, space):
            self._insert(record)

    def _insert(self, record: Record) -> None:
        with self._lock:
            absent = []
            for ancestor in record.lineage():
                if ancestor in self._leaves or ancestor in self._children:
                    break
                absent.append(ancestor)
            for ancestor in reversed(absent):
                self._hold(ancestor)
            for ancestor in reversed(absent[1:]):
                self._list(ancestor)
            # Of records that hold the same, `_choose` takes only the newest.
            for other in list(self._by_key.get(record.reply.key, ())):
                if other is not record and _holds_the_same(other, record):
                    self._displace(other)
            self._list(record)
            while self.nbytes > self._max_bytes:
                self._evict(next(iter(self._leaves)))

    def _hold(self, record: Record) -> None:
        self._leaves[record] = None
        if record.parent:
            self._leaves.pop(record.parent, None)
            self._children[record.parent] += 1
        self._known_keys.update(link.key for link in record.new_links)
        self.nbytes += record.nbytes

    def _list(self, record: Record) -> None:
        """Let requests find a record."""
        same_key = self._by_key.setdefault(record.reply.key, [])
        if record not in same_key:
            same_key.append(record)
        if len(same_key) > _MOST_RECORDS_PER_KEY:
            self._displace(same_key[0])

    def _is_listed(self, record: Record) -> bool:
        return record in self._by_key.get(record.reply.key, ())

    def _unlist(self, record: Record) -> None:
        if self._is_listed(record):
            self._by_key[record.reply.key].remove(record)
            if not self._by_key[record.reply.key]:
                del self._by_key[record.reply.key]

    def _displace(self, record: Record) -> None:
        """Give up a record for good. It goes once no other is built on it."""
        self._unlist(record)
        for unwanted in record.lineage():
            if unwanted not in self._leaves or self._is_listed(unwanted):
                return
            self._evict(unwanted)
            if self._store:
                self._store.discard(unwanted)

    def _evict(self, leaf: Record) -> None:
        del self._leaves[leaf]
        self._unlist(leaf)
        for link in leaf.new_links:
            self._known_keys[link.key] -= 1
            if self._known_keys[link.key] == 0:
                del self._known_keys[link.key]
        self.nbytes -= leaf.nbytes
        parent = leaf.parent
        if parent:
            self._children[parent] -= 1
            if self._children[parent] == 0:
                del self._children[parent]
                # The parent was last used no later than its last child.
                self._leaves[parent] = None
                self._leaves.move_to_end(parent, last=False)

    def _explain_unknown_history(self, links: Sequence[Link]) -> str | None:
        """Names the first link that no record has, if the request's history goes on past it."""
        place = 0
        while place < len(links) and links[place].key in self._known_keys:
            place += 1
        if place == 0:
            return None  # nothing is known of this tenant and conversation id
        if not any(link.is_reply for link in links[place:]):
            return None  # the request only adds a turn to what is known
        if links[place].index is None:
            return "no history is on record under these tools and template options"
        where = message_name(links[place])
        return f"{where} is not on record: it has changed, or is new to this server"


def message_name(link: Link) -> str:
    """What a report calls the link's message."""
    return link.origin or f"messages[{link.index or 0}]"


class _Base(NamedTuple):
    """A parent, and how much of it a new record keeps."""

    record: Record | None = None
    kept_links: int = 0
    kept_tokens: int = 0


def _content(link: Link) -> tuple[object, ...]:
    """All that `_compare` reads of a record's link, besides the key."""
    return link.droppable_digests, link.trailing_digests, link.verbatim


def _holds_the_same(one: Record, other: Record) -> bool:
    """Whether two records of one key cover the same requests, and hide the same from them."""
    if one.carryover.cut != other.carryover.cut:
        return False
    return list(map(_content, one.links())) == list(map(_content, other.links()))


class _Hidden(NamedTuple):
    """A span or some reasoning that a record holds and the request does not."""

    place: int
    digest: bytes


class _Comparison(NamedTuple):
    hidden: tuple[_Hidden, ...] = ()
    differs_at: int | None = None  # the first place where the record fails to cover the request


def _choose(records: Sequence[Record], links: Sequence[Link]) -> Lookup:
    """Pick the record that the request continues, among those whose reply is its last link."""
    covering: dict[tuple[_Hidden, ...], Record] = {}  # the newest record that hides these things
    furthest_difference = 0
    for record in records:
        comparison = _compare(record, links)
        if comparison.differs_at is None:
            covering[comparison.hidden] = record
        else:
            furthest_difference = max(furthest_difference, comparison.differs_at)
    if not covering:
        where = message_name(links[furthest_difference])
        return Lookup(reason=f"{where} has a span, reasoning or spacing that is new or changed")

    reply = links[-1]
    hidden = _disambiguate(covering, reply)
    if hidden is None:
        where = message_name(links[min(things[0].place for things in covering)])
        return Lookup(reason=f"several records hide different things from {where} on")
    hides_at = links[hidden[0].place] if hidden else None
    return Lookup(record=covering[hidden], reply=reply, hides_at=hides_at)


def _disambiguate(
    covering: dict[tuple[_Hidden, ...], Record], reply: Link
) -> tuple[_Hidden, ...] | None:
    """The key of the record to take. None if any choice might show another conversation's text."""
    if len(covering) == 1:
        return next(iter(covering))
    echoed = [hidden for hidden, record in covering.items() if reply.echoes & record.reply.echoes]
    if len(echoed) == 1:
        return echoed[0]
    if () in covering:
        return ()  # a record that hides nothing is always safe
    return None


def _compare(record: Record, links: Sequence[Link]) -> _Comparison:
    """Compare a record with a request's links, which have the same keys."""
    hidden = []
    for place, (held, sent) in enumerate(zip(record.links(), links, strict=True)):
        if place in record.carryover.cut:
            continue
        if held.verbatim and sent.verbatim and held.verbatim != sent.verbatim:
            return _Comparison(differs_at=place)
        required = sent.droppable_digests
        # The spans that trail the last reply are part of the new turn, so no record holds them.
        if place < len(links) - 1:
            required += sent.trailing_digests
        matched = 0
        for digest in held.droppable_digests + held.trailing_digests:
            if matched < len(required) and digest == required[matched]:
                matched += 1
            else:
                hidden.append(_Hidden(place, digest))
        if matched < len(required):
            return _Comparison(differs_at=place)
    return _Comparison(hidden=tuple(hidden))
