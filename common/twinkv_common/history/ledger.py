"""The ledger: which tokens were really in the context after each reply."""

import threading
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from .visible import Link

_DEFAULT_BYTES = 256 << 20
_LINK_BYTES = 512  # a link's Python objects and index entries, roughly

_Hidden = tuple[tuple[int, bytes], ...]  # (place in the chain, digest of an aside)


class Setting(NamedTuple):
    """What a conversation hands on to its next turn, besides tokens."""

    space: str = ""  # as in `Prompt`
    cut: frozenset[int] = frozenset()  # places in the chain that a shift has dropped
    next_cut: frozenset[int] | None = None
    epoch: int = 0  # how many engine failures came before


@dataclass(frozen=True, eq=False)
class Record:
    """A context after one reply. It stores only what it adds to the record that it continued."""

    parent: "Record | None"
    new_links: tuple[Link, ...]
    new_tokens: "array[int]"
    computed: int  # how many of all its tokens the model consumed; a cut reply's last is not one
    setting: Setting

    def lineage(self) -> Iterator["Record"]:
        record: Record | None = self
        while record:
            yield record
            record = record.parent

    def links(self) -> list[Link]:
        links: list[Link] = []
        for record in reversed(list(self.lineage())):
            # The parent's reply stands again first, with the spans that came to trail it.
            links[-1:] = record.new_links
        return links

    def tokens(self) -> list[int]:
        tokens = array("i")
        for record in reversed(list(self.lineage())):
            tokens += record.new_tokens
        return tokens.tolist()

    @property
    def length(self) -> int:
        return sum(len(record.new_tokens) for record in self.lineage())

    @property
    def nbytes(self) -> int:
        return len(self.new_tokens) * self.new_tokens.itemsize + len(self.new_links) * _LINK_BYTES


class Lookup(NamedTuple):
    record: Record | None = None  # the longest one that covers the request
    reply: Link | None = None  # the request's link for that record's reply
    hides_at: Link | None = None  # the request's first link at which the record holds more
    reason: str | None = None  # why no longer record was taken


class RecordStore(Protocol):
    """Keeps records past the ledger's budget and the process's life."""

    def save(self, record: Record) -> None:
        """Must not wait for a disk."""

    def load(self, key: bytes, space: str) -> list[Record]: ...


class Ledger:
    """Records by key, least recently used out first. Safe to call from several threads."""

    def __init__(self, max_bytes: int = _DEFAULT_BYTES, store: RecordStore | None = None) -> None:
        self._max_bytes, self._store = max_bytes, store
        self._lock = threading.Lock()
        self._by_key: dict[bytes, list[Record]] = {}
        self._by_age: OrderedDict[Record, None] = OrderedDict()
        self._known: Counter[bytes] = Counter()  # every key on the way to a record
        self.nbytes = 0

    def find(self, links: Sequence[Link], space: str = "") -> Lookup:
        for link in reversed(links):
            if self._store and link.is_reply and link.key not in self._by_key:
                for record in self._store.load(link.key, space):
                    self._insert(record)
            if link.key in self._by_key:
                break
        with self._lock:
            reason = self._where_history_parts(links)
            for end in range(len(links), 0, -1):
                if records := self._by_key.get(links[end - 1].key):
                    found = _choose(records, links[:end])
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
        setting: Setting,
    ) -> None:
        """Record a context. `links` and `tokens` are whole, and start with those of `parent`."""
        old_links = parent.links() if parent else []
        old_tokens = parent.length if parent else 0
        new_links = list(links[max(len(old_links) - 1, 0) :])
        if old_links:
            # The context holds the reply as it was sampled, whatever the request left of it.
            new_links[0] = replace(old_links[-1], trailing_digests=new_links[0].trailing_digests)
        record = Record(
            parent, tuple(new_links), array("i", tokens[old_tokens:]), computed, setting
        )
        self._insert(record)
        if self._store:
            self._store.save(record)

    def _insert(self, record: Record) -> None:
        with self._lock:
            # Ancestors stay younger than their heirs, so dropping the oldest always frees it.
            for ancestor in record.lineage():
                self._touch(ancestor)
            while self.nbytes > self._max_bytes:
                self._drop(next(iter(self._by_age)))

    def _touch(self, record: Record) -> None:
        if record not in self._by_age:
            self._by_age[record] = None
            self._by_key.setdefault(record.new_links[-1].key, []).append(record)
            self._known.update(link.key for link in record.new_links)
            self.nbytes += record.nbytes
        self._by_age.move_to_end(record)

    def _drop(self, record: Record) -> None:
        key = record.new_links[-1].key
        del self._by_age[record]
        self._by_key[key].remove(record)
        if not self._by_key[key]:
            del self._by_key[key]
        for link in record.new_links:
            self._known[link.key] -= 1
            if not self._known[link.key]:
                del self._known[link.key]
        self.nbytes -= record.nbytes

    def _where_history_parts(self, links: Sequence[Link]) -> str | None:
        known = next((n for n, link in enumerate(links) if link.key not in self._known), len(links))
        # With no reply past that point, the request only adds to what is known.
        if not known or not any(link.is_reply for link in links[known:]):
            return None
        if links[known].index is None:
            return "no history is on record under these tools and template options"
        return f"{name(links[known])} is not on record: it has changed, or is new to this server"


def name(link: Link) -> str:
    return link.origin or f"messages[{link.index or 0}]"


def _choose(records: Sequence[Record], links: Sequence[Link]) -> Lookup:
    """Pick, among the records of one key, the one that the request continues."""
    covering: dict[_Hidden, Record] = {}  # the newest record for each set of hidden things
    parts_at = 0
    for record in records:
        compared = _compare(record.links(), links, record.setting.cut)
        if isinstance(compared, int):
            parts_at = max(parts_at, compared)
        else:
            covering[compared] = record
    if not covering:
        where = name(links[parts_at])
        return Lookup(reason=f"{where} has a span, reasoning or spacing that is new or changed")
    if len(covering) > 1:
        echoed = {h: r for h, r in covering.items() if links[-1].echoes & r.new_links[-1].echoes}
        if len(echoed) == 1:
            covering = echoed
        elif () in covering:
            covering = {(): covering[()]}
        else:
            where = name(links[min(hidden[0][0] for hidden in covering)])
            return Lookup(reason=f"several records hide different things from {where} on")
    [(hidden, record)] = covering.items()
    return Lookup(record, links[-1], links[hidden[0][0]] if hidden else None)


def _compare(held: Sequence[Link], sent: Sequence[Link], cut: frozenset[int]) -> _Hidden | int:
    """What a record holds beyond the request, or the first place where it fails to cover it."""
    hidden: list[tuple[int, bytes]] = []
    for place, (old, new) in enumerate(zip(held, sent, strict=True)):
        if place in cut:
            continue
        if old.verbatim and new.verbatim and old.verbatim != new.verbatim:
            return place
        # Spans that trail the last reply are part of the new turn.
        wanted = new.droppable_digests + (new.trailing_digests if place < len(sent) - 1 else ())
        matched = 0
        for aside in old.droppable_digests + old.trailing_digests:
            if wanted[matched : matched + 1] == (aside,):
                matched += 1
            else:
                hidden.append((place, aside))
        if matched < len(wanted):
            return place
    return tuple(hidden)
