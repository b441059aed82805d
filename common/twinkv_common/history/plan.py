"""What the planner decides for one request."""

from dataclasses import dataclass
from typing import NamedTuple

from ..cache.prompt import Prompt
from .conversation import Conversation
from .ledger import Record
from .renderer import Renderer
from .report import Reason
from .shift import Cut, Cutter, ShiftMode
from .visible import Link


@dataclass(frozen=True)
class Chat:
    """A request's conversation, with all that it takes to render or to cut it again."""

    conversation: Conversation
    links: list[Link]
    renderer: Renderer
    cutter: Cutter
    shift: ShiftMode


class ExpectedState(NamedTuple):
    """A state that an earlier turn computed, and that this one should find in the cache."""

    tokens: int
    epoch: int  # how many engine failures came before it
    reply_name: str  # the message that it ends with


@dataclass
class Plan:
    prompt: Prompt
    chat: Chat | None = None  # None for a bare prompt
    record: Record | None = None  # the one that the prompt continues
    expected: ExpectedState | None = None
    hidden: int | None = None  # None if the context holds nothing that the request dropped
    reason: Reason | None = None
    cut: Cut = frozenset()
    next_cut: Cut | None = None  # the one whose state is being prepared
    shifts: int = 0
