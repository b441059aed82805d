"""Context shift: which messages a cut drops, and which KV survives a slide."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import dropwhile, islice, takewhile
from typing import Literal

from ..cache.tree import common_prefix
from ..model.sizing import round_up
from .conversation import Conversation, Message, Role
from .visible import Link

ShiftMode = Literal["off", "rebuild", "slide"]
Cut = frozenset[int]  # places in the chain, which stay the same as a conversation grows

_ANCHOR = 8  # tokens that must agree for old KV to be taken up again after a gap


class Cutter:
    """Cuts come in steps of half the room that the system prompt and the tools leave."""

    def __init__(
        self,
        conversation: Conversation,
        links: Sequence[Link],
        size: Callable[[Conversation], int],
        ctx: int,
    ) -> None:
        self._conversation, self._links, self._size, self._ctx = conversation, links, size, ctx
        self._sizes: dict[Cut, int] = {}

    @cached_property
    def step(self) -> int:
        head = takewhile(lambda message: message.role == "system", self._conversation.messages)
        bare = replace(self._conversation, messages=(*head, Message("user", ".")), prefill="")
        return max((self._ctx - self._size(bare)) // 2, 1)

    @property
    def high_water(self) -> int:
        """A cut that leaves more than this is not worth its recompute."""
        return self._ctx - self.step // 2

    def kept(self, cut: Cut) -> list[int]:
        """Indices of the messages that a cut leaves."""
        starts = {link.index: place for place, link in enumerate(self._links)}
        kept, place = [], 0
        for index in range(len(self._conversation.messages)):
            place = starts.get(index, place)  # spans alone go with the message before them
            if place not in cut:
                kept.append(index)
        return kept

    def apply(self, cut: Cut) -> Conversation:
        if not cut:
            return self._conversation
        return replace(
            self._conversation,
            messages=tuple(self._conversation.messages[n] for n in self.kept(cut)),
        )

    def size(self, cut: Cut) -> int:
        if cut not in self._sizes:
            self._sizes[cut] = self._size(self.apply(cut))
        return self._sizes[cut]

    def deepen(self, cut: Cut, excess: int) -> Cut:
        """Drop `excess` more tokens, rounded up to whole steps so that the result stays put."""
        if excess <= 0:
            return cut
        units = [unit for unit in self._units() if not cut.issuperset(unit)]
        target = self.size(cut) - round_up(excess, self.step)
        count = bisect_left(
            range(len(units)), True, key=lambda n: self.size(cut.union(*units[:n])) <= target
        )
        return cut.union(*units[:count])

    def _units(self) -> list[list[int]]:
        """What may go, oldest first: earlier turns, then the task's tool rounds but the last."""
        messages = self._conversation.messages
        roles: list[tuple[int, Role]] = []
        unanswered = 0
        for place, link in enumerate(self._links):
            if link.index is not None:
                message, role = messages[link.index], messages[link.index].role
                # A stray result is no task, and words between a call and its result start no turn.
                if role == "user" and (
                    message.call_id or (unanswered > 0 and _has_result(messages, link.index))
                ):
                    role = "tool"
                unanswered = (
                    len(message.calls)
                    if role == "assistant"
                    else unanswered - (message.role == "tool")
                )
                roles.append((place, role))
        roles = list(dropwhile(lambda entry: entry[1] == "system", roles))
        task = max((place for place, role in roles if role == "user"), default=-1)
        turns: list[list[int]] = []
        rounds: list[list[int]] = []
        for place, role in roles:
            if place < task:
                if role == "user" or not turns:
                    turns.append([])
                turns[-1].append(place)
            elif role == "assistant":
                rounds.append([place])
            elif rounds:
                rounds[-1].append(place)
        return turns + rounds[:-1]


def _has_result(messages: Sequence[Message], index: int) -> bool:
    """Whether a result follows this message before the next reply."""
    until_reply = takewhile(
        lambda message: message.role != "assistant", islice(messages, index, None)
    )
    return any(message.role == "tool" for message in until_reply)


def surviving(old: list[int], new: list[int]) -> list[range]:
    """Rising ranges of `old` that together spell as long a start of `new` as can be found."""
    spelled = common_prefix(old, new)
    ranges = [range(spelled)]
    haystack, wanted = ("".join(map(chr, tokens)) for tokens in (old, new))
    while True:
        # Each search is for a longer run than the best so far, so it ends at the longest.
        best, at = range(0), ranges[-1].stop
        while spelled + (length := max(len(best) + 1, _ANCHOR)) <= len(new):
            if (at := haystack.find(wanted[spelled : spelled + length], at)) < 0:
                break
            while (
                old[at + length : at + length + 1]
                == new[spelled + length : spelled + length + 1]
                != []
            ):
                length += 1
            best = range(at, at + length)
        if not best:
            return ranges
        ranges.append(best)
        spelled += len(best)
