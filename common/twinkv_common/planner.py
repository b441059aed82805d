"""Turns a conversation into the tokens that the model will see, and accounts for them after."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from .conversation import Conversation, Message
from .errors import ContextOverflowError, RequestError
from .ledger import Ledger, Record, name
from .scheduler import Job
from .spans import DEFAULT_TAGS, SpanScanner
from .tree import Mark, common_prefix
from .visible import Link, chain, reply_link

_SHORT_PROMPT = 1024
_REPLY_ROOM = 8192
_WORTH_A_MARK = 8  # a checkpoint that saves fewer tokens costs more than it saves

History = Literal["live", "exact"]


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


@dataclass
class Plan:
    tokens: list[int]
    marks: dict[int, Mark]
    lasting: bool
    links: list[Link] = field(default_factory=list)
    conversation: Conversation = field(default_factory=lambda: Conversation(()))
    record: Record | None = None  # the one continued
    held: int = 0  # tokens that a known conversation had computed, and this one shares
    held_epoch: int = 0
    held_through: str = ""
    hidden: int | None = None  # None if the context holds nothing that the request dropped
    reason: str | None = None


@dataclass(frozen=True)
class Reuse:
    match: Literal["exact-prefix", "visible-prefix", "miss"]
    cached: int
    prefilled: int
    hidden: int
    reason: str | None
    dropped: int = 0  # nothing is ever cut: a prompt that is too long is refused
    shifts: int = 0


class Planner:
    def __init__(self, ctx: int, history: History = "live", extra_tags: Iterable[str] = ()) -> None:
        self._ctx = ctx
        self._history = history
        self._scanner = SpanScanner([*DEFAULT_TAGS, *extra_tags])
        self._reported_epoch = 0
        self.ledger = Ledger()

    def plan_text(self, tokens: list[int]) -> Plan:
        """A bare prompt, which only the prefix tree can help."""
        if not tokens:
            raise RequestError("the prompt has no tokens")
        if len(tokens) >= self._ctx:
            raise ContextOverflowError(len(tokens), self._ctx)
        return Plan(tokens, {len(tokens) - 1: Mark.PROMPT}, len(tokens) >= _SHORT_PROMPT)

    def plan_chat(
        self, conversation: Conversation, renderer: Renderer, max_tokens: int | None = None
    ) -> Plan:
        plan = self.plan_text(renderer.render(conversation) or [])
        plan.links = chain(conversation, self._scanner)
        plan.conversation = conversation
        plan.lasting |= any(link.is_reply for link in plan.links)
        # Hidden tokens may not squeeze the reply: the client cannot know of them.
        room = min(max_tokens or self._ctx, self._ctx // 8, _REPLY_ROOM)
        longest = max(self._ctx - max(room, 1), len(plan.tokens))
        after = self._continue(plan, conversation, renderer, longest)
        self._place_marks(plan, conversation, renderer, after)
        return plan

    def record(
        self, plan: Plan, reply: Message, tokens: Sequence[int], fed: int, epoch: int
    ) -> None:
        """Note a finished reply to a chat.

        `tokens` spell it, with no end-of-turn token. The model has consumed the first `fed`.
        """
        index, tools = len(plan.conversation.messages), plan.conversation.tools
        links = [*plan.links, reply_link(plan.links[-1], reply, index, tools)]
        self.ledger.add(plan.record, links, [*plan.tokens, *tokens], len(plan.tokens) + fed, epoch)

    def report(self, plan: Plan, job: Job, epoch: int) -> Reuse:
        cached = job.match.resumable if job.match else 0
        lost = cached < plan.held
        reasons = [plan.reason]
        if epoch > self._reported_epoch or (lost and epoch > plan.held_epoch):
            reasons.append("an engine failure discarded the cached states")
        elif lost:
            reasons.append(
                f"the state after {plan.held_through} was not cached: it was evicted,"
                " or a recurrent state had no checkpoint there"
            )
        if job.recomputed:
            reasons.append(f"it paused for memory, and computed {job.recomputed} tokens again")
        self._reported_epoch = epoch
        return Reuse(
            "miss" if not cached else "exact-prefix" if plan.hidden is None else "visible-prefix",
            cached,
            len(plan.tokens) - cached,
            plan.hidden or 0,
            "; ".join(filter(None, reasons)) or None,
        )

    def _continue(
        self, plan: Plan, conversation: Conversation, renderer: Renderer, longest: int
    ) -> int | None:
        """Swap the plan's tokens for a record's where it can, and return that reply's index."""
        record, reply, hides_at, plan.reason = self.ledger.find(plan.links)
        if not record or not reply:
            return None
        recorded = record.tokens()
        tail = renderer.render(conversation, reply.index) if self._history == "live" else None
        if tail and len(recorded) + len(tail) <= longest:
            if hides_at:
                plan.hidden = max(len(recorded) + len(tail) - len(plan.tokens), 0)
            plan.tokens, plan.record = recorded + tail, record
        shared = common_prefix(recorded, plan.tokens)
        if shared < len(recorded):
            if self._history == "exact":
                why = "--history is exact"
            else:
                why = "the hidden tokens no longer fit" if tail else "the template cannot go on"
            plan.reason = f"{name(hides_at or reply)} was rendered afresh: {why}"
        else:
            plan.held, plan.held_epoch = record.computed, record.epoch
            plan.held_through = name(reply)
        return reply.index if plan.record else None

    def _place_marks(
        self, plan: Plan, conversation: Conversation, renderer: Renderer, after: int | None
    ) -> None:
        """Ask for checkpoints where later requests are likely to part from this one."""
        messages = conversation.messages
        start = len(plan.record.tokens()) if plan.record else 0
        wanted: dict[int, Mark] = {}
        # For a span right after the reply, that reply's own checkpoint will do.
        for index in range(len(messages) - 1, -1 if after is None else after + 1, -1):
            if (
                messages[index].role != "assistant"
                and self._scanner.split(messages[index].text).spans
            ):
                wanted[index] = Mark.SPAN
                break
        if after is None:
            first = next((n for n, m in enumerate(messages) if m.role != "system"), None)
            if first is not None:
                wanted[first] = Mark.SHARED
        plan.marks = {len(plan.tokens) - max(renderer.unstable_tail(conversation), 1): Mark.PROMPT}
        for index, mark in wanted.items():
            before = renderer.render_before(conversation, index, after)
            if (shared := common_prefix(before, plan.tokens[start:])) >= _WORTH_A_MARK:
                plan.marks[start + shared] = mark
