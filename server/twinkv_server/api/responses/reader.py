"""Reads a Responses request. `input_items.py` and `tools.py` read its two largest fields."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import Field

from twinkv_common.errors import RequestError
from twinkv_common.history.conversation import Conversation, Message

from ...events import Effort, Format, GenerationRequest
from ...json_input import Json
from ...limits import MAX_MESSAGES
from ..memory import History, Memory
from ..shared.content import Warnings, without_billing_line
from ..shared.fields import CommonFields
from ..shared.openai_formats import FormatType, JsonSchema, read_format
from ..shared.validation import Shape, decode, list_or_string, missing
from ..wire import Exchange, ReadContext
from .input_items import extend_history
from .tools import read_call_policy, read_tools, with_loaded
from .writer import ResponseOptions, ResponsesWriter

# A response repeats these fields of its request as they were sent.
_ECHOED_FIELDS = {
    "temperature",
    "top_p",
    "instructions",
    "previous_response_id",
    "max_output_tokens",
    "reasoning",
    "prompt_cache_key",
    "metadata",
}


class _Thinking(Shape):
    effort: Effort | None = None
    summary: str | None = None


class _Format(JsonSchema):
    type: FormatType


class _Text(Shape):
    format: _Format | None = None


class _CacheOptions(Shape):
    comparison_response_id: str | None = None


def _user_item(text: str) -> Json:
    return {"role": "user", "content": text}


class _Body(CommonFields):
    input: Annotated[list[Json], list_or_string(_user_item)] = Field([], max_length=MAX_MESSAGES)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Json] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning: _Thinking | None = None
    text: _Text | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: _CacheOptions | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: Json | None = None
    top_logprobs: int | None = None
    # These features are not served, so only their neutral values pass.
    background: Literal[False] | None = None
    conversation: None = None

    @property
    def allows_parallel_calls(self) -> bool:
        return self.parallel_tool_calls is not False


def read(data: bytes, context: ReadContext) -> Exchange:
    body = decode(_Body, data)
    warnings = Warnings()
    history = extend_history(_stored_history(body, context.memory), body.input, warnings)
    if not history.messages:
        raise missing("input")
    if body.top_logprobs:
        warnings.add("logprobs are served by Chat Completions and Completions only")
    declared = read_tools(body.tools or [], "tools", warnings)
    tools = with_loaded(declared, history.loaded_tools, body.tool_choice)
    conversation = Conversation(
        messages=_with_instructions(body.instructions, history.messages),
        tools=tuple(tool.function for tool in tools.values() if not tool.deferred),
        deferred_tools=tuple(tool.function for tool in tools.values() if tool.deferred),
        id=body.prompt_cache_key or "",
    )
    reasoning = body.reasoning or _Thinking()
    request = GenerationRequest(
        prompt=conversation,
        sampling=body.sampling(),
        max_tokens=body.max_output_tokens,
        warnings=list(warnings),
        effort=reasoning.effort,
        calls=read_call_policy(body.tool_choice, tools, parallel=body.allows_parallel_calls),
        format=_read_format(body.text),
        may_cut=body.truncation == "auto",
        signature=f"rs_{secrets.token_hex(12)}",
    )
    cache_options = body.prompt_cache_options or _CacheOptions()
    options = ResponseOptions(
        echoed_fields=_echoed_fields(body, context.model),
        tools=tools,
        reasoning_as_summary=reasoning.summary not in (None, "none"),
        history=history,
        store=body.store is not False,
        compared_id=cache_options.comparison_response_id,
    )
    writer = ResponsesWriter(request, context.memory, options)
    return Exchange(request, writer, stream=bool(body.stream), overflow_in_stream=True)


def _stored_history(body: _Body, memory: Memory) -> History:
    previous_id = body.previous_response_id
    if not previous_id:
        return History()
    history = memory.history(previous_id)
    if history is None:
        raise RequestError(
            f"Previous response with id {previous_id!r} not found: unstored, or expired.",
            "previous_response_id",
        )
    return history


def _with_instructions(
    instructions: str | None, history: tuple[Message, ...]
) -> tuple[Message, ...]:
    """Instructions hold for one request, so they are no part of the history that is stored."""
    text = without_billing_line(instructions or "")
    if not text:
        return history
    return (Message("system", text, origin="instructions"), *history)


def _read_format(text: _Text | None) -> Format | None:
    if text is None or text.format is None:
        return None
    return read_format(text.format.type, text.format, "text.format")


def _echoed_fields(body: _Body, model: str) -> Json:
    return {
        **body.model_dump(include=_ECHOED_FIELDS),
        "model": model,
        "tools": body.tools or [],
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.allows_parallel_calls,
    }
