"""Which replica serves a request. A conversation stays with its state for as long as it can."""

from collections import OrderedDict
from hashlib import blake2b
from typing import NamedTuple

_MAX_CONVERSATIONS = 200_000  # whose replica is remembered
# A request queues at its conversation's replica until that has this many requests for each lane.
_MAX_REQUESTS_PER_LANE = 3
# A replica with more than this multiple of the mean recent requests gets no new conversation.
_MAX_LOAD_RATIO = 1.05
# When a replica's count of recent requests passes this, all the counts are halved.
_RECENT_REQUESTS = 500


class Placement(NamedTuple):
    replica: int
    moved: str | None = None  # why the conversation left the replica that it was on


class Router:
    """Remembers each conversation's *home*, the replica that last served it and has its state.

    It has no lock, so only the gateway's event loop may use it.
    """

    def __init__(self, replicas: int, lanes: int) -> None:
        self.up = set(range(replicas))  # the caller keeps this current
        self._lanes = lanes
        self._homes: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._in_flight = [0] * replicas
        self._recent_requests = [0.0] * replicas

    def place(self, key: bytes, pinned: int | None = None) -> Placement | None:
        """Assign a request of conversation `key`, unless no replica is up. Call `done` after it.

        `pinned` is the one replica that can serve it, such as the holder of a stored response.
        """
        if not self.up:
            return None
        placement = self._choose(key, pinned)
        self._assign(key, placement.replica)
        return placement

    def done(self, replica: int) -> None:
        self._in_flight[replica] -= 1

    def _choose(self, key: bytes, pinned: int | None) -> Placement:
        if pinned is not None and pinned in self.up:
            return Placement(pinned)
        home = self._homes.get(key)
        if home is None:
            return Placement(self._choose_new_home(key))
        if home not in self.up:
            problem = "is down"
        elif self._has_long_queue(home) and self._replicas_with_a_free_lane():
            problem = "has a long queue"
        else:
            return Placement(home)
        moved = f"it moved from replica {home}, which {problem}"
        return Placement(self._choose_new_home(key), moved)

    def _assign(self, key: bytes, replica: int) -> None:
        self._homes[key] = replica
        self._homes.move_to_end(key)
        if len(self._homes) > _MAX_CONVERSATIONS:
            self._homes.popitem(last=False)
        self._in_flight[replica] += 1
        self._recent_requests[replica] += 1
        if self._recent_requests[replica] > _RECENT_REQUESTS:
            self._recent_requests = [count / 2 for count in self._recent_requests]

    def _choose_new_home(self, key: bytes) -> int:
        """The first lightly loaded replica, in an order that the key decides (rendezvous hashing).

        So a router that has restarted, or has one more replica, mostly chooses the same.
        """
        candidates = self._replicas_with_a_free_lane() or self._replicas_with_the_shortest_queue()
        recent = self._recent_requests
        total = sum(recent[replica] for replica in candidates)
        limit = _MAX_LOAD_RATIO * total / len(candidates) + 1
        lightly_loaded = [replica for replica in candidates if recent[replica] <= limit]
        return min(lightly_loaded, key=lambda replica: _rendezvous_rank(key, replica))

    def _has_long_queue(self, replica: int) -> bool:
        return self._in_flight[replica] >= _MAX_REQUESTS_PER_LANE * self._lanes

    def _replicas_with_a_free_lane(self) -> list[int]:
        return [replica for replica in self.up if self._in_flight[replica] < self._lanes]

    def _replicas_with_the_shortest_queue(self) -> list[int]:
        fewest = min(self._in_flight[replica] for replica in self.up)
        return [replica for replica in self.up if self._in_flight[replica] == fewest]


def _rendezvous_rank(key: bytes, replica: int) -> bytes:
    return blake2b(key + replica.to_bytes(4), digest_size=8).digest()
