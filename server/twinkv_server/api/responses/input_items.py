"""Reads the items of a request's `input` as messages."""

import json
from dataclasses import replace
from typing import Literal

from pydantic import Field

from twinkv_common.errors import RequestError
from twinkv_common.history.conversation import Message, ToolCall

from ...json_input import Json
from ..memory import History
from ..shared.content import Parts, Warnings, join_parts, system_text
from ..shared.tools import Arguments, describe_loaded
from ..shared.validation import Shape, validate
from .tools import TOOL_SEARCH, qualified_name, read_tools


class _MessageItem(Shape):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class _ReasoningItem(Shape):
    id: str | None = None
    summary: Parts = Field([])
    content: Parts = Field([])
    encrypted_content: str | None = None


class _CallItem(Shape):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: Arguments = ""
    input: str | None = None  # a custom tool's free text


class _CallOutputItem(Shape):
    call_id: str
    output: Parts


class _SearchCallItem(Shape):
    call_id: str | None = None
    arguments: Arguments = ""


class _SearchOutputItem(Shape):
    call_id: str | None = None
    tools: list[Json]


def extend_history(history: History, items: list[Json], warnings: Warnings) -> History:
    """The history followed by the items. A run of the assistant's items is one message."""
    messages = list(history.messages)
    loaded = dict(history.loaded_tools)
    for index, item in enumerate(items):
        path = f"input[{index}]"
        message: Message | None
        if item.get("type") == "tool_search_output":
            output = validate(_SearchOutputItem, item, path)
            found = read_tools(output.tools, f"{path}.tools", warnings)
            loaded |= found
            text = describe_loaded([tool.function for tool in found.values()])
            message = Message("tool", text, call_id=output.call_id or "")
        else:
            message = _read_item(item, path, warnings)
        if message is None:
            continue
        if message.role == "assistant" and messages and messages[-1].role == "assistant":
            messages[-1] = _merge(messages[-1], message)
        else:
            messages.append(replace(message, origin=path))
    return History(tuple(messages), loaded)


def _merge(reply: Message, addition: Message) -> Message:
    return replace(
        reply,
        text=reply.text + addition.text,
        reasoning=reply.reasoning + addition.reasoning,
        calls=reply.calls + addition.calls,
    )


def _read_item(item: Json, path: str, warnings: Warnings) -> Message | None:
    """None is for an item that is left out."""
    item_type = item.get("type") or "message"
    if item_type == "message":
        return _read_message(validate(_MessageItem, item, path), warnings)
    if item_type == "reasoning":
        return _read_reasoning(validate(_ReasoningItem, item, path), warnings)
    if item_type in ("function_call", "custom_tool_call"):
        return _read_call(validate(_CallItem, item, path))
    if item_type == "tool_search_call":
        search = validate(_SearchCallItem, item, path)
        call = ToolCall(id=search.call_id or "", name=TOOL_SEARCH, arguments=search.arguments)
        return Message(role="assistant", text="", calls=(call,))
    if item_type in ("function_call_output", "custom_tool_call_output"):
        result = validate(_CallOutputItem, item, path)
        return Message("tool", join_parts(result.output, warnings), call_id=result.call_id)
    if item_type == "item_reference" or not isinstance(item_type, str):
        raise RequestError(f"{path}: send the item itself, or use previous_response_id", path)
    warnings.add(f"an input item of type {item_type} was left out")
    return None


def _read_message(item: _MessageItem, warnings: Warnings) -> Message:
    if item.role == "user":
        return Message("user", join_parts(item.content, warnings))
    if item.role == "assistant":
        return Message("assistant", join_parts(item.content, warnings, separator=""))
    return Message("system", system_text(item.content, warnings))


def _read_reasoning(item: _ReasoningItem, warnings: Warnings) -> Message:
    return Message(
        role="assistant",
        text="",
        reasoning=join_parts(item.content or item.summary, warnings, separator=""),
        signature=item.encrypted_content or item.id or "",
    )


def _read_call(item: _CallItem) -> Message:
    arguments = item.arguments
    if item.input is not None:
        arguments = json.dumps({"input": item.input})
    name = qualified_name(item.namespace, item.name)
    call = ToolCall(id=item.call_id, name=name, arguments=arguments)
    return Message(role="assistant", text="", calls=(call,))
