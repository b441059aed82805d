"""What OpenAI's Chat Completions and Completions share: settings, errors, usage and framing."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from twinkv_common.errors import ContextOverflowError, RequestError

from ..events import Done, Logprob, Text
from .wire import Json, Shape, frame, or_string

_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "seed"}
_PENALTIES = {"repetition_penalty", "presence_penalty", "frequency_penalty"}


class StreamOptions(Shape):
    include_usage: bool | None = None


class Settings(Shape):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop: Annotated[list[Annotated[str, Field(max_length=1024)]], or_string(str)] = Field(
        [], max_length=64
    )
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=-1, le=2**24)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None

    def sampling(self, logprobs: int | None) -> dict[str, Any]:
        given = self.model_dump(include=_SAMPLING | _PENALTIES, exclude_none=True)
        if self.temperature and self.temperature < 1e-5:  # it would round to 0 on the device
            given["temperature"] = 0
        try:
            bias = {int(token): value for token, value in (self.logit_bias or {}).items()}
        except ValueError:
            raise RequestError("logit_bias: its keys must be token ids", "logit_bias") from None
        return given | {"logit_bias": bias, "logprobs": logprobs}

    @property
    def stops(self) -> list[str]:
        return [stop for stop in self.stop if stop]


def error_body(error: Exception, prompt_field: str = "messages") -> Json:
    message, param, code = str(error), None, None
    if isinstance(error, ContextOverflowError):
        # Agents recognise this wording, and compact their history.
        message = (
            f"This model's maximum context length is {error.limit} tokens. However, your"
            f" {prompt_field} resulted in {error.tokens} tokens, which leaves no room for a reply."
        )
        param, code = prompt_field, "context_length_exceeded"
    elif isinstance(error, RequestError):
        param = error.field
    kind = "invalid_request_error" if isinstance(error, RequestError) else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


class ChoiceWriter(ABC):
    """A `Writer` for the APIs that answer with a list of choices."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, settings: Settings, wants_logprobs: bool) -> None:
        identifier = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identifier, "created": int(time.time()), "model": model}
        self._usage_apart = bool(settings.stream_options and settings.stream_options.include_usage)
        self._wants_logprobs = wants_logprobs

    @abstractmethod
    def content(self, events: Sequence[Text], streaming: bool) -> Json: ...

    @abstractmethod
    def logprobs(self, logprobs: Sequence[Logprob]) -> Json: ...

    def whole(self, events: list[Text], done: Done) -> Json:
        choice = self._choice(events, done, streaming=False)
        return {**self._head, "object": self.whole_object, "choices": [choice], **_totals(done)}

    def opening(self) -> Iterator[str]:
        yield from ()

    def event(self, event: Text | Done) -> Iterator[str]:
        if isinstance(event, Text):
            yield self.chunk([self._choice([event], None, streaming=True)])
            return
        last = [self._choice([], event, streaming=True)]
        if self._usage_apart:
            yield self.chunk(last)
        yield self.chunk([] if self._usage_apart else last, **_totals(event))
        yield "data: [DONE]\n\n"

    def failure(self, error: Exception) -> Iterator[str]:
        yield frame(error_body(error))

    def chunk(self, choices: list[Json], **more: Any) -> str:
        return frame({**self._head, "object": self.chunk_object, "choices": choices, **more})

    def _choice(self, events: Sequence[Text], done: Done | None, streaming: bool) -> Json:
        scored = [logprob for event in events for logprob in event.logprobs]
        return {
            "index": 0,
            **self.content(events, streaming),
            "logprobs": self.logprobs(scored) if self._wants_logprobs else None,
            "finish_reason": done and ("length" if done.ending == "length" else "stop"),
        }


def _totals(done: Done) -> Json:
    usage = {
        "prompt_tokens": done.prompt_tokens,
        "completion_tokens": done.reply_tokens,
        "total_tokens": done.prompt_tokens + done.reply_tokens,
        "prompt_tokens_details": {"cached_tokens": done.cached_tokens},
    }
    return {"usage": usage, "twinkv": done.report}


def token_text(logprob: Logprob) -> str:
    return logprob.piece.decode(errors="backslashreplace")
