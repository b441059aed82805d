"""Which replica serves a request. A conversation stays with its state for as long as it can."""

from collections import OrderedDict
from hashlib import blake2b
from typing import NamedTuple

_REMEMBERED = 200_000  # conversations
_PATIENCE = 3  # a request queues at its own replica until that has so many for each lane
_SLACK = 1.05  # a replica with more than this share of recent requests gets no new conversation
_MEMORY = 500  # of so many requests for each replica


class Placement(NamedTuple):
    replica: int
    moved: str | None = None  # why it left the one that it was on


class Router:
    def __init__(self, replicas: int, lanes: int) -> None:
        self.up = set(range(replicas))
        self._lanes = lanes
        self._homes: OrderedDict[bytes, int] = OrderedDict()
        self._in_flight = [0] * replicas
        self._recent = [0.0] * replicas

    def place(self, key: bytes, pinned: int | None = None) -> Placement | None:
        """None if no replica is up. Call `done` after the request.

        `pinned` is the one replica that can serve it, such as the holder of a stored response.
        """
        if not self.up:
            return None
        home, moved = self._homes.pop(key, None), None
        if pinned is not None and pinned in self.up:
            chosen = pinned
        elif home is None:
            chosen = self._least_busy_in_turn(key)
        elif home not in self.up:
            chosen, moved = self._least_busy_in_turn(key), "is down"
        elif self._in_flight[home] >= _PATIENCE * self._lanes and self._with_a_free_lane():
            chosen, moved = self._least_busy_in_turn(key), "has a long queue"
        else:
            chosen = home
        self._homes[key] = chosen
        if len(self._homes) > _REMEMBERED:
            self._homes.popitem(last=False)
        self._in_flight[chosen] += 1
        self._recent[chosen] += 1
        if self._recent[chosen] > _MEMORY:
            self._recent = [count / 2 for count in self._recent]
        return Placement(chosen, moved and f"it moved from replica {home}, which {moved}")

    def done(self, replica: int) -> None:
        self._in_flight[replica] -= 1

    def _with_a_free_lane(self) -> list[int]:
        return [n for n in self.up if self._in_flight[n] < self._lanes]

    def _least_busy_in_turn(self, key: bytes) -> int:
        """The first with room, in an order of the key's own (rendezvous hashing).

        So a router that has lost its memory, or has one more replica, mostly chooses the same.
        """
        fewest = min(self._in_flight[n] for n in self.up)
        candidates = self._with_a_free_lane() or [
            n for n in self.up if self._in_flight[n] == fewest
        ]
        most = _SLACK * sum(self._recent[n] for n in candidates) / len(candidates) + 1
        roomy = (n for n in candidates if self._recent[n] <= most)
        return min(roomy, key=lambda n: blake2b(key + n.to_bytes(4), digest_size=8).digest())
