"""Anthropic's `/v1/messages`: the request."""

import json
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from twinkv_common.errors import RequestError
from twinkv_common.history.conversation import Conversation, Message, ToolCall

from ..events import CallPolicy, Effort, Format, GenerationRequest
from ..limits import MAX_MESSAGES
from .content import (
    Part,
    Parts,
    ToolName,
    Warnings,
    function_tool,
    skip_tool,
    system_text,
    text_of,
    text_part,
)
from .memory import Memory
from .messages_writer import MessagesWriter
from .wire import Exchange, Json, SamplingFields, Shape, Stops, check, decode, missing, or_string


class _Block(Part):
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None
    source: Any = None


class _Result(Shape):
    content: Parts


class _Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], or_string(text_part)]


class _Tool(Shape):
    type: str | None = None
    name: ToolName
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class _Choice(Shape):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Shape):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class _Format(Shape):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _Output(Shape):
    effort: Effort | None = None
    format: _Format | None = None


class _Metadata(Shape):
    user_id: str | None = None


class _Diagnostics(Shape):
    previous_message_id: str | None = None


class _Request(SamplingFields):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Parts = Field([])
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Stops = Field([])
    tools: list[_Tool] | None = None
    tool_choice: _Choice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None  # the beta's name for `output_config.format`
    metadata: _Metadata | None = None
    diagnostics: _Diagnostics | None = None


def read(body: bytes, model: str, memory: Memory, thinks_unasked: bool) -> Exchange:
    request, warnings = decode(_Request, body), Warnings()
    system = system_text(request.system, warnings)
    messages = [Message("system", system, origin="system")] if system else []
    for index, message in enumerate(request.messages):
        messages += _messages(message, index, warnings)
    # A request that ends in the assistant's words asks for the rest of them.
    prefill = (
        messages.pop().text if messages[-1].role == "assistant" and not messages[-1].calls else ""
    )
    tools = []
    for index, tool in enumerate(request.tools or ()):
        if tool.input_schema is not None:
            tools.append(tool)
        elif tool.type in (None, "custom"):
            raise missing(f"tools[{index}].input_schema")
        else:
            skip_tool(tool.type, warnings)
    conversation = Conversation(
        tuple(messages),
        tuple(function_tool(tool.name, tool.description, tool.input_schema) for tool in tools),
        id=(request.metadata and request.metadata.user_id) or "",
        prefill=prefill,
    )
    output = request.output_config or _Output()
    form = output.format or request.output_format
    if prefill and (form or (request.tool_choice and request.tool_choice.type in ("any", "tool"))):
        raise RequestError(
            "messages: a final assistant message cannot begin a format or a forced call"
        )
    thinking = request.thinking.type != "disabled" if request.thinking else thinks_unasked
    ask = GenerationRequest(
        conversation,
        request.sampling(),
        request.max_tokens,
        request.stop_sequences,
        list(warnings),
        thinking and not prefill,
        output.effort or _effort(request.thinking),
        _policy(request.tool_choice or _Choice(type="auto"), {t.name for t in tools if t.strict}),
        Format(form.definition, True, "output_config.format") if form else None,
        signature=secrets.token_urlsafe(24),
    )
    compared = (request.diagnostics or _Diagnostics()).previous_message_id
    return Exchange(ask, MessagesWriter(model, ask, memory, compared), bool(request.stream))


def _messages(message: _Message, index: int, warnings: Warnings) -> Iterator[Message]:
    """Tool results become messages of their own, ahead of the text that came with them."""
    origin = f"messages[{index}]"
    parts: list[Part] = []
    calls, thoughts = [], []
    for n, block in enumerate(message.content):
        where = f"{origin}.content[{n}]"
        if block.type == "tool_result":
            result = text_of(check(_Result, {"content": block.content}, where).content, warnings)
            text = f"Error: {result}" if block.is_error else result
            yield Message("tool", text, call_id=block.tool_use_id or "", origin=origin)
        elif block.type == "tool_use":
            if message.role != "assistant":
                raise RequestError(f"{where}: only the assistant uses tools", where)
            if not block.name:
                raise missing(f"{where}.name")
            calls.append(ToolCall(block.id or "", block.name, json.dumps(block.input or {})))
        elif block.type in ("thinking", "redacted_thinking"):
            thoughts.append(block)
        elif isinstance(block.source, dict) and block.source.get("type") == "text":
            parts.append(Part(type="text", text=str(block.source.get("data", ""))))
        else:
            parts.append(block)
    if message.role == "assistant":
        reasoning = "".join(block.thinking or "" for block in thoughts)
        signature = (thoughts and thoughts[0].signature) or ""
        text = text_of(parts, warnings, "")
        yield Message(
            "assistant", text, reasoning, tuple(calls), signature=signature, origin=origin
        )
    elif (text := text_of(parts, warnings)) or not any(
        b.type == "tool_result" for b in message.content
    ):
        yield Message(message.role, text, origin=origin)


def _effort(thinking: _Thinking | None) -> Effort | None:
    budget = thinking.budget_tokens if thinking else None
    return (
        None
        if budget is None
        else "low"
        if budget < 4096
        else "medium"
        if budget < 16384
        else "high"
    )


def _policy(choice: _Choice, strict: set[str]) -> CallPolicy:
    if choice.type == "tool" and not choice.name:
        raise missing("tool_choice.name")
    allowed = {"none": set(), "tool": {choice.name or ""}}.get(choice.type)
    parallel = not choice.disable_parallel_tool_use and choice.type != "tool"
    return CallPolicy(allowed, choice.type in ("any", "tool"), parallel, strict, "toolu_")
