"""OpenAI's `/v1/responses`: the request."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from twinkv_common.errors import RequestError
from twinkv_common.history.conversation import Conversation, Message, ToolCall

from ..events import CallPolicy, Effort, GenerationRequest
from ..limits import MAX_MESSAGES
from .content import (
    Arguments,
    Parts,
    ToolName,
    Warnings,
    function_tool,
    skip_tool,
    system_text,
    text_of,
)
from .memory import Memory
from .openai import FormatKind, JsonSchema, read_format
from .responses_writer import Echo, ResponsesWriter, ToolKind
from .wire import Exchange, Json, SamplingFields, Shape, check, decode, missing, or_string, typed

# A custom tool takes free text, which models know how to write only as an argument.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Message(Shape):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class _Reasoning(Shape):
    id: str | None = None
    summary: Parts = Field([])
    content: Parts = Field([])
    encrypted_content: str | None = None


class _Call(Shape):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: Arguments = ""
    input: str | None = None


class _Output(Shape):
    call_id: str
    output: Parts


class _Grammar(Shape):
    definition: str | None = None


class _Tool(Shape):
    type: str
    name: ToolName | None = None
    namespace: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Grammar | None = None
    tools: "list[_Tool] | None" = None


class _Choice(_Tool):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] | None = None


class _Thinking(Shape):
    effort: Effort | None = None
    summary: str | None = None


class _Format(JsonSchema):
    type: FormatKind


class _Text(Shape):
    format: _Format | None = None


class _CacheOptions(Shape):
    comparison_response_id: str | None = None


class _Request(SamplingFields):
    input: Annotated[list[Json], or_string(lambda text: {"role": "user", "content": text})] = Field(
        [], max_length=MAX_MESSAGES
    )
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
    background: Literal[False] | None = None
    conversation: None = None


def read(body: bytes, model: str, memory: Memory) -> Exchange:
    request, warnings = decode(_Request, body), Warnings()
    history = _history(request, memory, warnings)
    if not history:
        raise missing("input")
    if request.top_logprobs:
        warnings.add("logprobs are served by Chat Completions and Completions only")
    tools = dict(_tools(request.tools or [], warnings))
    system = (
        [Message("system", request.instructions, origin="instructions")]
        if request.instructions
        else []
    )
    conversation = Conversation(
        (*system, *history),
        tuple(_definition(name, tool) for name, tool in tools.items()),
        id=request.prompt_cache_key or "",
    )
    form, thinking = request.text and request.text.format, request.reasoning or _Thinking()
    ask = GenerationRequest(
        conversation,
        request.sampling(),
        request.max_output_tokens,
        warnings=list(warnings),
        effort=thinking.effort,
        calls=_policy(request, {name for name, tool in tools.items() if tool.strict}),
        format=read_format(form.type, form, "text.format") if form else None,
        may_cut=request.truncation == "auto",
        signature=f"rs_{secrets.token_hex(12)}",
    )
    shown = {"instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p"}
    settings = request.model_dump(include=shown | {"metadata", "reasoning", "prompt_cache_key"}) | {
        "model": model,
        "tools": request.tools or [],
        "tool_choice": request.tool_choice or "auto",
        "parallel_tool_calls": request.parallel_tool_calls is not False,
    }
    echo = Echo(
        settings,
        {
            name: ToolKind(t.type == "custom", t.name or "", t.namespace)
            for name, t in tools.items()
        },
        thinking.summary not in (None, "none"),
        None if request.store is False else history,
        (request.prompt_cache_options or _CacheOptions()).comparison_response_id,
    )
    return Exchange(
        ask, ResponsesWriter(ask, memory, echo), bool(request.stream), overflow_in_stream=True
    )


def _history(request: _Request, memory: Memory, warnings: Warnings) -> tuple[Message, ...]:
    messages: list[Message] = []
    if previous := request.previous_response_id:
        if not (stored := memory.history(previous)):
            raise RequestError(
                f"Previous response with id {previous!r} not found: unstored, or expired.",
                "previous_response_id",
            )
        messages += stored
    for index, item in enumerate(request.input):
        if not (message := _message(item, f"input[{index}]", warnings)):
            continue
        last = messages[-1] if messages else None
        if last and last.role == message.role == "assistant":  # one reply is several items
            messages[-1] = replace(
                last,
                text=last.text + message.text,
                reasoning=last.reasoning + message.reasoning,
                calls=last.calls + message.calls,
            )
        else:
            messages.append(replace(message, origin=f"input[{index}]"))
    return tuple(messages)


def _message(item: Json, where: str, warnings: Warnings) -> Message | None:
    kind = item.get("type") or "message"
    if kind == "message":
        message = check(_Message, item, where)
        if message.role in ("system", "developer"):
            return Message("system", system_text(message.content, warnings))
        return Message(
            message.role, text_of(message.content, warnings, "\n" * (message.role == "user"))
        )
    if kind == "reasoning":
        thought = check(_Reasoning, item, where)
        reasoning = text_of(thought.content or thought.summary, warnings, "")
        return Message(
            "assistant", "", reasoning, signature=thought.encrypted_content or thought.id or ""
        )
    if kind in ("function_call", "custom_tool_call"):
        call = check(_Call, item, where)
        arguments = call.arguments if call.input is None else json.dumps({"input": call.input})
        return Message(
            "assistant",
            "",
            calls=(ToolCall(call.call_id, _flat(call.namespace, call.name), arguments),),
        )
    if kind in ("function_call_output", "custom_tool_call_output"):
        output = check(_Output, item, where)
        return Message("tool", text_of(output.output, warnings), call_id=output.call_id)
    if kind == "item_reference" or not isinstance(kind, str):
        raise RequestError(f"{where}: send the item itself, or use previous_response_id", where)
    warnings.add(f"an input item of type {kind} was left out")
    return None


def _tools(given: list[Json], warnings: Warnings) -> Iterator[tuple[str, _Tool]]:
    for index, plain in enumerate(given):
        if plain.get("type") not in ("function", "custom", "namespace"):
            skip_tool(str(plain.get("type")), warnings)
            continue
        outer = check(_Tool, plain, f"tools[{index}]")
        is_group = outer.type == "namespace"
        for tool in (outer.tools or []) if is_group else [outer]:
            if not tool.name or not outer.name:
                raise missing(f"tools[{index}].name")
            tool.namespace = outer.name if is_group else None
            yield _flat(tool.namespace, tool.name), tool


def _flat(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _definition(name: str, tool: _Tool) -> Json:
    if tool.type != "custom":
        return function_tool(name, tool.description, tool.parameters)
    description = f"{tool.description or ''}\nPut the whole text in the `input` argument."
    if tool.format and tool.format.definition:
        description += f" It follows this grammar:\n{tool.format.definition}"
    return function_tool(name, description.strip(), _FREE_TEXT)


def _policy(request: _Request, strict: set[str]) -> CallPolicy:
    choice = check(_Choice, typed(request.tool_choice or "auto"), "tool_choice")
    forced = choice.type in ("function", "custom")
    if forced and not choice.name:
        raise missing("tool_choice.name")
    named = [choice] if forced else choice.tools or []
    allowed = {_flat(tool.namespace, tool.name) for tool in named if tool.name}
    return CallPolicy(
        None if choice.type in ("auto", "required") else allowed,
        forced or "required" in (choice.type, choice.mode),
        request.parallel_tool_calls is not False and not forced,
        strict,
    )
