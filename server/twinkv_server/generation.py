"""One request in flight: takes tokens on the device thread, and yields events on the event loop."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import asdict, replace
from itertools import count

from twinkv_common.conversation import Conversation, Message
from twinkv_common.engine import Sample
from twinkv_common.planner import Plan
from twinkv_common.scheduler import Finish, Job

from .detokenizer import Detokenizer
from .events import Ask, Done, Ending, Event, Failed, Logprob, Text
from .service import Service

log = logging.getLogger("twinkv")

_PROGRESS_SECONDS = 5.0
_ENDINGS: dict[Finish, Ending] = {
    Finish.END_OF_TURN: "end_of_turn",
    Finish.STOPPED: "stop_string",
    Finish.LENGTH: "length",
}
_numbers = count(1)


async def generate(service: Service, ask: Ask) -> "Generation":
    """Start a request, or raise before it has changed anything."""
    began = time.monotonic()
    generation = Generation(service, ask, await asyncio.to_thread(service.plan, ask), began)
    service.worker.submit(generation.job)
    return generation


class Generation:
    """The scheduler's `Listener`."""

    def __init__(self, service: Service, ask: Ask, plan: Plan, began: float) -> None:
        self._service, self._ask, self._plan = service, ask, plan
        self._model = model = service.model
        self.job = Job(
            plan.tokens,
            replace(model.sampling, **{"seed": secrets.randbits(63), **ask.sampling}),
            ask.max_tokens or service.limits.ctx,
            self,
            model.stop_tokens,
            plan.marks,
            ask.prompt.tenant if isinstance(ask.prompt, Conversation) else "",
            plan.lasting,
        )
        self._number = next(_numbers)
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._detokenizer = Detokenizer(model.tokenizer, ask.stops)
        self._samples: list[Sample] = []
        self._reported = 0  # samples whose logprobs have left
        self._text: list[str] = []
        self._began = self._logged = began
        self._first_token = 0.0

    async def events(self) -> AsyncIterator[Event]:
        while isinstance(event := await self._events.get(), Text):
            yield event
        yield event

    def cancel(self) -> None:
        self.job.cancelled = True

    def prefilled(self, done: int, total: int) -> None:
        now = time.monotonic()
        if done == total:
            self._first_token = now
        elif now - self._logged >= _PROGRESS_SECONDS:
            self._logged = now
            log.info("request %d: prefill at %d of %d tokens", self._number, done, total)

    def sampled(self, sample: Sample) -> bool:
        self._samples.append(sample)
        self._send_text(self._detokenizer.push(sample.token))
        return self._detokenizer.stopped_at is None

    def finished(self, finish: Finish) -> int:
        if finish in (Finish.CANCELLED, Finish.FAILED):
            what = "was cancelled" if finish is Finish.CANCELLED else "failed in the engine"
            log.info("request %d %s after %d tokens", self._number, what, len(self.job.reply))
            self._send(Failed(f"the request {what}; the server's log has the cause"))
            return len(self.job.reply)
        self._send_text(self._detokenizer.flush())
        kept = self._detokenizer.whole_tokens
        if isinstance(self._ask.prompt, Conversation):
            reply = Message("assistant", "".join(self._text))
            fed = min(kept, len(self.job.reply) - 1)
            self._service.planner.record(
                self._plan, reply, self._detokenizer.spelling(), fed, self._service.worker.epoch
            )
        self._send(self._done(finish))
        return kept

    def _send_text(self, text: str) -> None:
        is_chat = isinstance(self._ask.prompt, Conversation)
        if is_chat and len(self._samples) == 1 and self._model.tokenizer.adds_space:
            text = text.removeprefix(" ")
        whole = self._detokenizer.whole_tokens
        released, self._reported = self._samples[self._reported : whole], whole
        piece = self._model.tokenizer.piece
        logprobs = [
            Logprob(piece(s.token), s.logprob, [Logprob(piece(t), v) for t, v in s.alternatives])
            for s in released
            if s.logprob is not None
        ]
        if text or logprobs:
            self._text.append(text)
            self._send(Text(text, logprobs))

    def _done(self, finish: Finish) -> Done:
        reuse = self._service.planner.report(self._plan, self.job, self._service.worker.epoch)
        sampled = len(self.job.reply)
        log.info(
            "request %d: %s, cached %d, prefilled %d, first token %.2f s, %d tokens at %.1f/s%s",
            self._number,
            reuse.match,
            reuse.cached,
            reuse.prefilled,
            self._first_token - self._began,
            sampled,
            (sampled - 1) / max(time.monotonic() - self._first_token, 1e-6),
            f" ({reuse.reason})" if reuse.reason else "",
        )
        report = {
            "backend": self._service.backend,
            **asdict(reuse),
            "warnings": list(self._ask.warnings),
        }
        return Done(_ENDINGS[finish], len(self.job.prompt), reuse.cached, sampled, report)

    def _send(self, event: Event) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)
