"""What Chat Completions and Completions share: settings, and a reply as a list of choices."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from twinkv_common.errors import RequestError
from twinkv_common.history.conversation import Message

from ..events import CallBroken, CallEnd, Delta, Done, Logprob, Scores
from .openai import error_body
from .wire import Json, SamplingFields, Shape, Stops, frame


class StreamOptions(Shape):
    include_usage: bool | None = None


class Settings(SamplingFields):
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop: Stops = Field([])
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None

    def sampling(self, logprobs: int | None = None) -> dict[str, Any]:
        try:
            bias = {int(token): value for token, value in (self.logit_bias or {}).items()}
        except ValueError:
            raise RequestError("logit_bias: its keys must be token ids", "logit_bias") from None
        return super().sampling() | {"logit_bias": bias, "logprobs": logprobs}


class ChoiceWriter(ABC):
    """A `Writer`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, settings: Settings, wants_logprobs: bool) -> None:
        identifier = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identifier, "created": int(time.time()), "model": model}
        self._usage_apart = bool(settings.stream_options and settings.stream_options.include_usage)
        self._wants_logprobs = wants_logprobs

    @abstractmethod
    def content(self, reply: Message) -> Json: ...

    @abstractmethod
    def delta(self, event: Delta | None) -> Json: ...

    @abstractmethod
    def logprobs(self, logprobs: Sequence[Logprob]) -> Json: ...

    def whole(self, events: list[Delta], done: Done) -> Json:
        choice = self.choice(self.content(done.reply), done)
        if self._wants_logprobs:
            scored = [
                one for event in events if isinstance(event, Scores) for one in event.logprobs
            ]
            choice["logprobs"] = self.logprobs(scored)
        return {**self._head, "object": self.whole_object, "choices": [choice], **_totals(done)}

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield from ()

    def heartbeat(self) -> Iterator[str]:
        yield self.chunk([self.choice(self.delta(None))])

    def event(self, event: Delta | Done) -> Iterator[str]:
        if isinstance(event, Done):
            last = [self.choice(self.delta(None), event)]
            if self._usage_apart:
                yield self.chunk(last)
            yield self.chunk([] if self._usage_apart else last, **_totals(event))
            yield "data: [DONE]\n\n"
        elif isinstance(event, Scores):
            yield self.chunk(
                [self.choice(self.delta(None)) | {"logprobs": self.logprobs(event.logprobs)}]
            )
        elif not isinstance(event, CallEnd | CallBroken):
            yield self.chunk([self.choice(self.delta(event))])

    def failure(self, error: Exception) -> Iterator[str]:
        yield frame(error_body(error))

    def chunk(self, choices: list[Json], **more: Any) -> str:
        return frame({**self._head, "object": self.chunk_object, "choices": choices, **more})

    def choice(self, content: Json, done: Done | None = None) -> Json:
        finish = done and (
            "length" if done.cut else "tool_calls" if done.ending == "tool_calls" else "stop"
        )
        return {"index": 0, **content, "logprobs": None, "finish_reason": finish}


def _totals(done: Done) -> Json:
    usage = {
        "prompt_tokens": done.prompt_tokens,
        "completion_tokens": done.reply_tokens,
        "total_tokens": done.prompt_tokens + done.reply_tokens,
        "prompt_tokens_details": {"cached_tokens": done.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
    }
    return {"usage": usage, "twinkv": done.report}


def token_text(logprob: Logprob) -> str:
    return logprob.piece.decode(errors="backslashreplace")
