"""One request in flight: takes tokens on the device thread, and gives events on the event loop."""

import asyncio
import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import count

from twinkv_common.engine import Sample
from twinkv_common.errors import RequestError
from twinkv_common.history.conversation import Conversation, Message
from twinkv_common.scheduling.job import Finish, Job, Listener, Prompt

from ..events import (
    CallEnd,
    Delta,
    Done,
    Ending,
    Event,
    Failed,
    GenerationRequest,
    Logprob,
    Reasoning,
    Scores,
)
from ..replies.blocks import Blocks
from ..replies.grammar import ConstraintError
from ..replies.parser import ReplyParser
from ..tokenizing.detokenizer import Detokenizer
from .monitor import Progress
from .service import Prepared, Service
from .worker import STOPPING, UnavailableError

log = logging.getLogger("twinkv")

_PROGRESS_SECONDS = 5.0
_numbers = count(1)


async def generate(service: Service, ask: GenerationRequest) -> "Generation":
    """Start a request, or raise before it has changed anything."""
    began = time.monotonic()
    generation = Generation(service, ask, await asyncio.to_thread(service.prepare, ask), began)
    service.monitor.begin(generation.progress)
    try:
        service.worker.submit(generation.job)
    except UnavailableError:
        service.monitor.end(generation.progress, "failed")
        raise
    return generation


class Generation(Listener):
    def __init__(
        self, service: Service, ask: GenerationRequest, prepared: Prepared, began: float
    ) -> None:
        self._service, self._ask, self._prepared = service, ask, prepared
        self._conversation = ask.prompt if isinstance(ask.prompt, Conversation) else None
        model, plan = service.model, prepared.plan
        self.job = Job(
            plan.prompt,
            replace(model.sampling, **{"seed": secrets.randbits(63), **ask.sampling}),
            ask.max_tokens or service.limits.ctx,
            self,
            model.stop_tokens,
        )
        self._plan = plan  # replaced by each shift in mid-reply
        self.events: asyncio.Queue[Event] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._detokenizer = Detokenizer(model.tokenizer, ask.stops, prepared.syntax.markers)
        self._parser = ReplyParser(prepared.syntax)
        self._blocks = Blocks()
        self._samples: list[Sample] = []
        self._scored = 0  # samples whose logprobs have left
        self._reasoning_tokens = 0
        self._has_its_call = False  # the one that is allowed, where calls may not be parallel
        self._failure: str | None = None
        self._logged = began
        self.progress = Progress(next(_numbers), ask.tenant, *prepared.shown_as, self.job, began)

    @property
    def prompt_tokens(self) -> int:
        return len(self._prepared.plan.prompt.tokens)

    def cancel(self) -> None:
        self.job.cancelled = True

    def prefilled(self, done: int, total: int) -> None:
        now, self.progress.prefilled = time.monotonic(), done
        if done == total:
            self.progress.first_token = now
        elif now - self._logged >= _PROGRESS_SECONDS:
            self._logged = now
            log.info("request %d: prefill at %d of %d tokens", self.progress.number, done, total)

    def masks(self, draft: Sequence[int]) -> Sequence[bytes]:
        return self._prepared.constraint.masks(draft) if self._prepared.constraint else ()

    def shifted(self) -> Prompt | None:
        try:
            plan = self._service.planner.shift(self._plan, self.job.reply)
        except RequestError as error:
            self._failure = f"the context shift failed: {error}"
            return None
        self._plan = plan or self._plan
        return plan.prompt if plan else None

    def sampled(self, sample: Sample) -> bool:
        self._samples.append(sample)
        try:
            if self._prepared.constraint:
                self._prepared.constraint.advance(sample.token)
        except ConstraintError as error:
            self._failure = str(error)
            return False
        self._read(self._detokenizer.push(sample.token))
        return self._detokenizer.stopped_at is None and not self._has_its_call

    def finished(self, finish: Finish) -> int:
        if self._failure or finish in (Finish.CANCELLED, Finish.FAILED):
            what = "failed in the engine" if finish is Finish.FAILED else "was cancelled"
            what = "failed" if self._failure else what
            stopping = finish is Finish.FAILED and self._service.worker.stopping
            what = "was cut off by the shutdown" if stopping else what
            log.info(
                "request %d %s after %d tokens", self.progress.number, what, len(self.job.reply)
            )
            cancelled = finish is Finish.CANCELLED
            self._service.monitor.end(self.progress, "cancelled" if cancelled else "failed")
            message = self._failure or f"the request {what}; the server's log has the cause"
            self._send(Failed(STOPPING, 503) if stopping else Failed(message))
            return len(self.job.reply)
        self._read(self._detokenizer.flush())
        self._publish(self._parser.end(cut=finish is Finish.LENGTH))
        reply, kept = self._blocks.message(self._ask.signature), self._detokenizer.whole_tokens
        spelling, dialect = self._detokenizer.spelling(), self._prepared.syntax.dialect
        if self._has_its_call and dialect and dialect.closer:  # the model had no chance to write it
            spelling += self._service.model.tokenizer.encode(f"\n{dialect.closer}")
        if self._conversation:
            whole = replace(reply, text=self._conversation.prefill + reply.text)
            fed, epoch = min(kept, len(self.job.reply) - 1), self._service.worker.epoch
            self._service.planner.record(self._plan, whole, spelling, fed, epoch)
            self._service.anticipate(self._plan, whole, spelling)
        self._send(self._done(finish, reply))
        return kept

    def _read(self, text: str) -> None:
        tokenizer = self._service.model.tokenizer
        opens_reply = (
            self._conversation and not self._conversation.prefill and len(self._samples) == 1
        )
        if opens_reply and tokenizer.adds_space:
            text = text.removeprefix(" ")
        self._publish(self._parser.feed(text))
        whole, piece = self._detokenizer.whole_tokens, tokenizer.piece
        released, self._scored = self._samples[self._scored : whole], whole
        if logprobs := [
            Logprob(piece(s.token), s.logprob, [Logprob(piece(t), v) for t, v in s.alternatives])
            for s in released
            if s.logprob is not None
        ]:
            self._send(Scores(logprobs))

    def _publish(self, events: list[Delta]) -> None:
        for event in events:
            if self._has_its_call:
                return
            self._has_its_call = isinstance(event, CallEnd) and not self._ask.calls.parallel
            if isinstance(event, Reasoning):
                self._reasoning_tokens = len(self._samples)
            self._blocks.add(event)
            self._send(event)

    def _ending(self, finish: Finish, reply: Message) -> Ending:
        if finish is Finish.LENGTH:
            return "max_tokens" if len(self.job.reply) >= self.job.max_tokens else "context_full"
        if self._detokenizer.stopped_at:
            return "stop_string"
        return "tool_calls" if reply.calls else "end_of_turn"

    def _done(self, finish: Finish, reply: Message) -> Done:
        service, sampled = self._service, len(self.job.reply)
        reuse = service.planner.report(
            self._prepared.plan, self._plan, self.job, service.worker.epoch
        )
        reuse = replace(
            reuse, reason="; ".join(filter(None, [self._ask.moved, reuse.reason])) or None
        )
        where = {} if service.replica is None else {"replica": service.replica}
        log.info(
            "request %d: %s, cached %d%s, prefilled %d, first token %.2f s, %d tokens at %.1f/s%s",
            self.progress.number,
            reuse.match,
            reuse.cached,
            f" ({reuse.restored} from disk)" if reuse.restored else "",
            reuse.prefilled,
            self.progress.wait,
            sampled,
            self.progress.speed or 0,
            f" ({reuse.reason})" if reuse.reason else "",
        )
        service.monitor.end(self.progress, "served", reuse)
        warnings = [*self._ask.warnings, *self._prepared.warnings]
        if self._plan.prompt.slid:
            warnings.append("this context has slid, so its state is approximate")
        if self._parser.malformed:
            warnings.append(
                "the model wrote a malformed call, or named an unknown tool: it is in the text"
            )
        return Done(
            self._ending(finish, reply),
            self._detokenizer.stopped_at,
            reply,
            self.prompt_tokens,
            reuse.cached,
            sampled,
            self._reasoning_tokens,
            {"backend": service.backend.name, **where, **asdict(reuse), "warnings": warnings},
        )

    def _send(self, event: Event) -> None:
        with suppress(RuntimeError):  # the loop has closed, as the server stops
            self._loop.call_soon_threadsafe(self.events.put_nowait, event)
