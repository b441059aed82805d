"""Turns a conversation into the tokens that the model will see, and accounts for them after."""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Literal

from ..cache.tree import Mark, Slide, common_prefix
from ..errors import ContextOverflowError, RequestError
from ..model.sizing import Limits
from ..scheduling.job import IDLE_JOBS, SLID, Job, Prompt
from .conversation import Conversation, Message
from .expectation import next_request
from .ledger import Ledger, Lookup, RecordStore, Setting, name
from .plan import Chat, Plan, Renderer, Report
from .shift import Cut, Cutter, ShiftMode, surviving
from .spans import DEFAULT_TAGS, SpanScanner
from .visible import chain, reply_link

_SHORT_PROMPT = 1024
_REPLY_ROOM = 8192
_WORTH_A_MARK = 8  # a checkpoint that saves fewer tokens costs more than it saves

History = Literal["live", "exact"]


class Planner:
    def __init__(
        self,
        limits: Limits,
        history: History = "live",
        extra_tags: Iterable[str] = (),
        shift: ShiftMode = "off",
        store: RecordStore | None = None,
    ) -> None:
        self._limits, self._ctx, self._shift = limits, limits.ctx, shift
        self.history: History = "exact" if limits.deterministic else history
        # With less room, a prepared state would evict the conversation that it is for.
        self.prepares_cuts = limits.cache_tokens >= 2 * limits.ctx and not limits.deterministic
        self.scanner = SpanScanner([*DEFAULT_TAGS, *extra_tags])
        self._slides = count()
        self._reported_epoch = 0
        self._anticipated: deque[tuple[Job, bytes]] = deque(maxlen=IDLE_JOBS)
        self.ledger = Ledger(store=store)

    @property
    def shifts(self) -> bool:
        return self._shift != "off"

    def plan_text(self, tokens: list[int], tenant: str = "") -> Plan:
        """A bare prompt, which only the prefix tree can help, and which has no turns to cut."""
        self._check(tokens)
        marks = {len(tokens) - 1: Mark.PROMPT}
        return Plan(Prompt(tokens, marks, len(tokens) >= _SHORT_PROMPT, tenant))

    def plan_chat(
        self,
        conversation: Conversation,
        renderer: Renderer,
        max_tokens: int | None = None,
        may_cut: bool = False,
    ) -> Plan:
        """`may_cut` asks for `rebuild` where shift is off."""
        links = chain(conversation, self.scanner)
        cutter = Cutter(
            conversation, links, lambda kept: len(renderer.render(kept) or ()), self._ctx
        )
        shift = "rebuild" if may_cut and self._shift == "off" else self._shift
        chat, found = (
            Chat(conversation, links, renderer, cutter, shift),
            self.ledger.find(links, conversation.tenant),
        )
        if found.record and found.record.setting.cut and shift == "off":
            found = Lookup(reason="its context had been cut, and this request allows no cut")
        old = found.record.setting if found.record else Setting(conversation.tenant)
        # Where no record may say, the request alone decides the cut.
        cut = old.cut
        if shift != "off" and (self._limits.deterministic or not found.record):
            cut = self._stateless_cut(chat, 0)
        plan = self._afresh(chat, cut, old.space)
        plan.shifts, plan.next_cut, plan.reason = int(cut != old.cut), old.next_cut, found.reason
        # Hidden tokens may not squeeze the reply: the client cannot know of them.
        room = min(max_tokens or self._ctx, self._ctx // 8, _REPLY_ROOM)
        longest = max(self._ctx - max(room, 1), len(plan.prompt.tokens)) if shift == "off" else None
        after = self._continue(plan, chat, found, longest)
        if len(plan.prompt.tokens) >= self._ctx and shift != "off":
            plan = self._cut(plan, chat, [], found.record.tokens() if found.record else [])
            after = None
        self._check(plan.prompt.tokens)
        self._place_marks(plan, chat, after)
        return plan

    def shift(self, plan: Plan, reply: list[int]) -> Plan | None:
        """The plan on which a reply that has filled the context goes on, if a cut makes room."""
        if not plan.chat or plan.chat.shift == "off":
            return None
        shifted = self._cut(plan, plan.chat, reply, plan.prompt.tokens + reply)
        if len(shifted.prompt.tokens) + len(reply) >= self._ctx:
            return None
        self._place_marks(shifted, plan.chat, None)
        return shifted

    def record(
        self, plan: Plan, reply: Message, tokens: Sequence[int], fed: int, epoch: int
    ) -> None:
        """Note a finished reply to a chat.

        `tokens` spell the reply, with no end-of-turn token. The model has consumed the first `fed`.
        """
        chat, prompt = plan.chat, plan.prompt
        assert chat
        context = [*prompt.tokens, *tokens]
        # If the template refuses this cut, the turn that needs it will say so.
        with suppress(RequestError):
            if plan.next_cut is None and self._nears_a_cut(chat, len(context)):
                excess = self._ctx - (plan.hidden or 0) - chat.cutter.high_water
                plan.next_cut = chat.cutter.deepen(plan.cut, excess)
        index, tools = len(chat.conversation.messages), chat.conversation.tools
        links = [*chat.links, reply_link(chat.links[-1], reply, index, tools)]
        setting = Setting(prompt.space, plan.cut, plan.next_cut, epoch)
        self.ledger.add(plan.record, links, context, len(prompt.tokens) + fed, setting)

    def anticipate(self, plan: Plan, reply: Message, tokens: Sequence[int]) -> list[Job]:
        """After `record`: idle work for the next turn. It renders, so keep it off the device."""
        chat, context, prompts = plan.chat, [*plan.prompt.tokens, *tokens], []
        assert chat
        with suppress(RequestError):
            if plan.next_cut is not None and self._nears_a_cut(chat, len(context)):
                ahead = self._afresh(chat, plan.next_cut, plan.prompt.space)
                self._place_marks(ahead, chat, None)
                prompts.append(ahead.prompt)
            # A call's result comes at once, and changes nothing before it.
            if self.history == "exact" and not reply.calls:
                expected = next_request(chat.cutter.apply(plan.cut), reply, self.scanner)
                # Less its last token, which may merge with the user's first word.
                head = chat.renderer.render_before(expected, len(expected.messages) - 1, None)[:-1]
                if common_prefix(context, head) + _WORTH_A_MARK < min(len(context), len(head)):
                    prompts.append(Prompt(head, lasting=False, space=plan.prompt.space))
        jobs = [Job(prompt, idle=True) for prompt in prompts if len(prompt.tokens) < self._ctx]
        keys = {link.key for link in chat.links}
        for job, key in list(self._anticipated):
            job.cancelled |= key in keys  # its conversation has moved on
        self._anticipated.extend((job, chat.links[-1].key) for job in jobs)
        return jobs

    def report(self, first: Plan, last: Plan, job: Job, epoch: int) -> Report:
        """`last` is the plan after any shifts in mid-reply."""
        cached = job.match.resumable if job.match else 0
        lost = cached < first.held and not self._limits.deterministic
        reasons = [first.reason]
        if epoch > self._reported_epoch or (lost and epoch > first.held_epoch):
            reasons.append("an engine failure discarded the cached states")
        elif lost:
            reasons.append(
                f"the state after {first.held_through} was not cached: it was evicted,"
                " or a recurrent state had no checkpoint there"
            )
        if job.recomputed:
            what = "paused for memory" if last is first else "was cut in mid-reply"
            reasons.append(f"it {what}, and computed {job.recomputed} tokens again")
        if last.prompt.slide_failed:
            reasons.append("the KV to slide was gone or had no room, so it was computed again")
        self._reported_epoch = epoch
        chat = last.chat
        return Report(
            "miss" if not cached else "exact-prefix" if first.hidden is None else "visible-prefix",
            cached,
            min(job.restored, cached),
            len(first.prompt.tokens) - cached,
            first.hidden or 0,
            len(chat.conversation.messages) - len(chat.cutter.kept(last.cut))
            if chat and last.cut
            else 0,
            last.shifts,
            job.drafted,
            job.accepted,
            "; ".join(filter(None, reasons)) or None,
        )

    def _check(self, tokens: list[int]) -> None:
        if not tokens:
            raise RequestError("the prompt has no tokens")
        if len(tokens) >= self._ctx:
            raise ContextOverflowError(len(tokens), self._ctx)

    def _afresh(self, chat: Chat, cut: Cut, space: str) -> Plan:
        tokens = chat.renderer.render(chat.cutter.apply(cut)) or []
        lasting = len(tokens) >= _SHORT_PROMPT or any(link.is_reply for link in chat.links)
        return Plan(Prompt(tokens, {}, lasting, space), chat, cut=cut)

    def _nears_a_cut(self, chat: Chat, length: int) -> bool:
        is_long = chat.shift == "rebuild" and self.prepares_cuts and length > self._ctx // 2
        return is_long and length >= chat.cutter.high_water

    def _stateless_cut(self, chat: Chat, reply: int) -> Cut:
        return chat.cutter.deepen(
            frozenset(), chat.cutter.size(frozenset()) + reply - self._ctx + 1
        )

    def _cut(self, plan: Plan, chat: Chat, reply: list[int], old: list[int]) -> Plan:
        """Shift a plan that has run out of room. `old` is the context whose KV may be cached."""
        cutter, cut = chat.cutter, plan.next_cut
        if self._limits.deterministic:
            cut = self._stateless_cut(chat, len(reply))
        elif cut is None or cutter.size(cut) + len(reply) > cutter.high_water:
            cut = cutter.deepen(plan.cut, cutter.size(plan.cut) + len(reply) - cutter.high_water)
        shifted = self._afresh(chat, cut, plan.prompt.space)
        shifted.shifts, shifted.reason = plan.shifts + 1, "the context was cut"
        if chat.shift == "slide":
            prompt = shifted.prompt
            slide = Slide(prompt.space, old, surviving(old, (prompt.tokens + reply)[:-1]))
            # Slid KV is approximate, so it gets a tree that no other conversation can name.
            shifted.prompt = replace(prompt, space=f"{SLID}{next(self._slides)}", slide=slide)
        return shifted

    def _continue(self, plan: Plan, chat: Chat, found: Lookup, longest: int | None) -> int | None:
        """Swap the plan's tokens for a record's where it can, and return that reply's index."""
        record, reply, hides_at, _ = found
        if not record or not reply:
            return None
        recorded, prompt, tail, after = record.tokens(), plan.prompt, None, None
        if self.history == "live":
            after = chat.cutter.kept(plan.cut).index(reply.index or 0)
            tail = chat.renderer.render(chat.cutter.apply(plan.cut), after)
        if tail and (longest is None or len(recorded) + len(tail) <= longest):
            if hides_at:
                plan.hidden = max(len(recorded) + len(tail) - len(prompt.tokens), 0)
            prompt.tokens, plan.record = recorded + tail, record
        if plan.shifts:
            plan.reason = "the context was cut"
        elif common_prefix(recorded, prompt.tokens) < len(recorded):
            if self.history == "exact":
                why = "--history is exact"
            else:
                why = "the hidden tokens no longer fit" if tail else "the template cannot go on"
            plan.reason = f"{name(hides_at or reply)} was rendered afresh: {why}"
        else:
            plan.held, plan.held_epoch = record.computed, record.setting.epoch
            plan.held_through = name(reply)
        return after if plan.record else None

    def _place_marks(self, plan: Plan, chat: Chat, after: int | None) -> None:
        """Ask for checkpoints where later requests are likely to part from this one."""
        conversation, prompt = chat.cutter.apply(plan.cut), plan.prompt
        messages = conversation.messages
        start = plan.record.length if plan.record else 0
        wanted: dict[int, Mark] = {}
        # For a span right after the reply, that reply's own checkpoint will do.
        for index in range(len(messages) - 1, -1 if after is None else after + 1, -1):
            if (
                messages[index].role != "assistant"
                and self.scanner.split(messages[index].text).spans
            ):
                wanted[index] = Mark.SPAN
                break
        if after is None:
            first = next((n for n, m in enumerate(messages) if m.role != "system"), None)
            if first is not None:
                wanted[first] = Mark.SHARED
        tail = max(chat.renderer.unstable_tail(conversation), 1)
        prompt.marks = {len(prompt.tokens) - tail: Mark.PROMPT}
        for index, mark in wanted.items():
            before = chat.renderer.render_before(conversation, index, after)
            if (shared := common_prefix(before, prompt.tokens[start:])) >= _WORTH_A_MARK:
                prompt.marks[start + shared] = mark
