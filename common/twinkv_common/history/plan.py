"""What the planner decides for one request, and what a response says of it."""

from dataclasses import dataclass
from typing import Literal, Protocol

from ..scheduling.job import Prompt
from .conversation import Conversation
from .ledger import Record
from .shift import Cut, Cutter, ShiftMode
from .visible import Link


class Renderer(Protocol):
    """A chat template and its tokenizer.

    With `after`, a rendering starts where the text of that assistant message ends.
    """

    def render(self, conversation: Conversation, after: int | None = None) -> list[int] | None:
        """The prompt. None if the template gives `after` no place."""

    def render_before(self, conversation: Conversation, index: int, after: int | None) -> list[int]:
        """The prompt's likely tokens up to the text of one message."""

    def unstable_tail(self, conversation: Conversation) -> int:
        """How many of the prompt's last tokens the template leaves out of the next turn."""


@dataclass(frozen=True)
class Chat:
    conversation: Conversation
    links: list[Link]
    renderer: Renderer
    cutter: Cutter
    shift: ShiftMode


@dataclass
class Plan:
    prompt: Prompt
    chat: Chat | None = None
    record: Record | None = None  # the one continued
    held: int = 0  # tokens that a known conversation had computed, and this one shares
    held_epoch: int = 0
    held_through: str = ""
    hidden: int | None = None  # None if the context holds nothing that the request dropped
    reason: str | None = None
    cut: Cut = frozenset()
    next_cut: Cut | None = None  # the one whose state is being prepared
    shifts: int = 0


@dataclass(frozen=True)
class Report:
    match: Literal["exact-prefix", "visible-prefix", "miss"]
    cached: int
    restored: int
    prefilled: int
    hidden: int
    dropped: int
    shifts: int
    drafted: int
    accepted: int
    reason: str | None
