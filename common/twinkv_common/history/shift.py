"""Context shift: which messages a cut drops, and which KV survives a slide."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice, takewhile
from typing import Literal

from ..errors import ContextOverflowError
from ..model.sizing import round_up
from ..tokens import common_prefix, searchable
from .conversation import Conversation, Message, Role
from .measure import Measure
from .visible import Link

ShiftMode = Literal["off", "rebuild", "slide"]
# A cut is a set of places in the chain of links, which stay the same as a conversation grows.
Cut = frozenset[int]

_MIN_RUN = 8  # tokens that must agree for old KV to be taken up again after a gap
# An oversized history is dropped unread in stretches of this many bytes. Each new stretch
# moves a cut that the request alone decides, so a stretch is several contexts long.
_STRETCH_BYTES_PER_TOKEN = 8
_LEAST_STRETCH_BYTES = 1 << 20


class Cutter:
    """Chooses the messages to drop from one request's conversation.

    Measuring renders a conversation, so a cutter belongs on the thread pool.
    """

    def __init__(self, conversation: Conversation, links: Sequence[Link], measure: Measure) -> None:
        self._conversation = conversation
        self._links = links
        self._measure = measure
        self._ctx = measure.ctx
        self._sizes: dict[Cut, int] = {}

    @cached_property
    def step(self) -> int:
        """Cuts come in steps of half the tokens that the system prompt and the tools leave free."""
        system = takewhile(lambda message: message.role == "system", self._conversation.messages)
        shortest = replace(self._conversation, messages=(*system, Message("user", ".")), prefill="")
        free = self._ctx - self._measure.count(shortest)
        return max(free // 2, 1)

    @property
    def high_water(self) -> int:
        """A cut that leaves more tokens than this is not worth computing the context again."""
        return self._ctx - self.step // 2

    def kept(self, cut: Cut) -> list[int]:
        """The indices of the messages that a cut leaves."""
        return [index for index, place in enumerate(self._places) if place not in cut]

    def apply(self, cut: Cut) -> Conversation:
        """The conversation that a cut leaves."""
        if not cut:
            return self._conversation
        messages = tuple(self._conversation.messages[index] for index in self.kept(cut))
        return replace(self._conversation, messages=messages)

    def size(self, cut: Cut) -> int:
        """The number of tokens that a cut leaves."""
        if cut not in self._sizes:
            self._sizes[cut] = self._measure.count(self.apply(cut))
        return self._sizes[cut]

    def deepen(self, cut: Cut, excess: int) -> Cut:
        """Extend a cut by `excess` tokens, or by as many as may go.

        The excess is rounded up to whole steps, so that the next turns arrive at the same cut.
        """
        if excess <= 0:
            return cut
        groups = self._droppable_groups(cut)
        target = self.size(cut) - round_up(excess, self.step)

        def is_enough(count: int) -> bool:
            return self.size(cut.union(*groups[:count])) <= target

        fewest = bisect_left(range(len(groups)), True, key=is_enough)
        return cut.union(*groups[:fewest])

    def drop_oversize(self, cut: Cut) -> Cut:
        """Extend a cut over the old messages that are far from fitting, without tokenising them.

        What it leaves is cheap to count. Raises `ContextOverflowError` if no cut can fit.
        """
        if not self._measure.is_large(self.apply(cut)):
            return cut
        groups = self._droppable_groups(cut)
        deepest = cut.union(*groups)
        least = self._measure.estimate_if_oversized(self.apply(deepest)) or self.size(deepest)
        if least >= self._ctx:
            raise ContextOverflowError(least, self._ctx)
        for last in reversed(self._stretch_ends(groups)):
            if self._measure.estimate_if_oversized(self.apply(cut.union(*groups[:last]))):
                return cut.union(*groups[: last + 1])
        return cut

    def _stretch_ends(self, groups: list[list[int]]) -> list[int]:
        """The index of each stretch's last group. They stay put as a conversation grows."""
        stretch = max(_STRETCH_BYTES_PER_TOKEN * self._ctx, _LEAST_STRETCH_BYTES)
        bytes_at: Counter[int] = Counter()
        for place, message in zip(self._places, self._conversation.messages, strict=True):
            bytes_at[place] += message.nbytes
        ends = []
        nbytes = 0
        for index, group in enumerate(groups):
            nbytes += sum(bytes_at[place] for place in group)
            if nbytes >= stretch:
                ends.append(index)
                nbytes = 0
        return ends

    @cached_property
    def _places(self) -> list[int]:
        """The place of each message."""
        place_of = {link.index: place for place, link in enumerate(self._links)}
        places = []
        place = 0
        for index in range(len(self._conversation.messages)):
            # A span-only message has no link of its own, and goes with the message before it.
            place = place_of.get(index, place)
            places.append(place)
        return places

    def _droppable_groups(self, cut: Cut) -> list[list[int]]:
        """The places that may go beyond a cut, in groups that go together, oldest first.

        The *task* is the last user message. The groups are the turns before it, and then its rounds
        of a reply and its results, except the last round.
        """
        roles = self._roles()
        task = max((place for place, role in roles.items() if role == "user"), default=-1)
        turns: list[list[int]] = []
        rounds: list[list[int]] = []
        for place, role in roles.items():
            if place < task:
                if role == "user" or not turns:
                    turns.append([])
                turns[-1].append(place)
            elif role == "assistant":
                rounds.append([place])
            elif rounds:
                rounds[-1].append(place)
        return [group for group in turns + rounds[:-1] if not cut.issuperset(group)]

    def _roles(self) -> dict[int, Role]:
        """The role at each place after the system prompt. Only a turn's start counts as "user"."""
        messages = self._conversation.messages
        roles: dict[int, Role] = {}
        unanswered_calls = 0
        for place, link in enumerate(self._links):
            if link.index is None:
                continue
            message = messages[link.index]
            if message.role == "system" and not roles:
                continue
            roles[place] = message.role
            if message.role == "assistant":
                unanswered_calls = len(message.calls)
            elif message.role == "tool":
                unanswered_calls -= 1
            elif message.role == "user":
                is_stray_result = bool(message.call_id)
                is_within_round = unanswered_calls > 0 and _result_follows(messages, link.index)
                if is_stray_result or is_within_round:
                    roles[place] = "tool"
        return roles


def _result_follows(messages: Sequence[Message], index: int) -> bool:
    """Whether a tool result follows this message before the next reply."""
    for message in islice(messages, index, None):
        if message.role == "tool":
            return True
        if message.role == "assistant":
            break
    return False


def surviving_ranges(old: list[int], new: list[int]) -> list[range]:
    """Rising ranges of `old` that together spell as long a start of `new` as can be found."""
    matched = common_prefix(old, new)
    ranges = [range(matched)]
    old_text = searchable(old)
    new_text = searchable(new)
    while True:
        run = _longest_run(old_text, new_text[matched:], start=ranges[-1].stop)
        if not run:
            return ranges
        ranges.append(run)
        matched += len(run)


def _longest_run(text: str, wanted: str, start: int) -> range:
    """Where the longest prefix of `wanted` lies in `text[start:]`. Empty if under `_MIN_RUN`."""
    best = range(0)
    length = _MIN_RUN
    # Each search is for a longer run than the best so far, so the last that succeeds is the best.
    while length <= len(wanted):
        start = text.find(wanted[:length], start)
        if start < 0:
            break
        max_length = min(len(wanted), len(text) - start)
        while length < max_length and text[start + length] == wanted[length]:
            length += 1
        best = range(start, start + length)
        length += 1
    return best
