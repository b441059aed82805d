"""OpenAI's `/v1/chat/completions`."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from twinkv_common.conversation import Conversation, Message, ToolCall
from twinkv_common.engine import MAX_ALTERNATIVES
from twinkv_common.errors import RequestError

from ..events import Ask, Logprob, Text
from .openai import ChoiceWriter, Settings, token_text
from .wire import Exchange, Json, Shape, decode, join_blocks, or_string, system_text


class _Part(Shape):
    type: Literal["text"]
    text: str


class _Function(Shape):
    name: str
    arguments: Annotated[
        str, BeforeValidator(lambda v: json.dumps(v) if isinstance(v, dict) else v)
    ] = ""


class _Call(Shape):
    id: str = ""
    function: _Function


class _Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_Part], or_string(lambda text: {"type": "text", "text": text})] = Field(
        []
    )
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Format(Shape):
    type: Literal["text"]


class _Request(Settings):
    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)
    prompt_cache_key: str | None = None
    tools: list[Json] | None = None
    response_format: _Format | None = None
    chat_template_kwargs: Json | None = None


def read(body: bytes, model: str) -> Exchange:
    request = decode(_Request, body)
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs: it needs logprobs to be true", "top_logprobs")
    conversation = Conversation(
        tuple(_message(message, n) for n, message in enumerate(request.messages)),
        tuple(request.tools or ()),
        request.chat_template_kwargs or {},
        id=request.prompt_cache_key or "",
    )
    ask = Ask(
        conversation,
        request.sampling((request.top_logprobs or 0) if request.logprobs else None),
        request.max_completion_tokens or request.max_tokens,
        request.stops,
        ["tools reach the chat template, but calls come back as text"] if request.tools else [],
    )
    return Exchange(ask, _Writer(model, request, bool(request.logprobs)), bool(request.stream))


def _message(message: _Message, index: int) -> Message:
    if message.role != "assistant" and "content" not in message.model_fields_set:
        raise RequestError(
            f"messages[{index}].content: Field required", f"messages[{index}].content"
        )
    text = join_blocks(part.text for part in message.content)
    if message.role in ("system", "developer"):
        return Message("system", system_text(text))
    if message.role == "assistant":
        calls = (
            ToolCall(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()
        )
        return Message("assistant", text, message.reasoning_content or "", tuple(calls))
    return Message(message.role, text, call_id=message.tool_call_id or "")


class _Writer(ChoiceWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterator[str]:
        delta = {"role": "assistant", "content": ""}
        yield self.chunk([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}])

    def content(self, events: Sequence[Text], streaming: bool) -> Json:
        text = "".join(event.text for event in events)
        if streaming:
            return {"delta": {"content": text} if events else {}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        content = [
            _entry(one) | {"top_logprobs": list(map(_entry, one.alternatives))} for one in logprobs
        ]
        return {"content": content, "refusal": None}


def _entry(logprob: Logprob) -> Json:
    return {"token": token_text(logprob), "logprob": logprob.value, "bytes": list(logprob.piece)}
