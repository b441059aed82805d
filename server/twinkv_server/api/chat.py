"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from twinkv_common.engine import MAX_ALTERNATIVES
from twinkv_common.errors import RequestError
from twinkv_common.history.conversation import Conversation, Message, ToolCall

from ..events import (
    CallArguments,
    CallPolicy,
    CallStart,
    Delta,
    Effort,
    GenerationRequest,
    Logprob,
    Reasoning,
    Text,
)
from ..limits import MAX_MESSAGES
from .choices import ChoiceWriter, Settings, token_text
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
from .openai import FormatKind, JsonSchema, read_format
from .wire import Exchange, Json, Shape, decode, missing, typed


class _Function(Shape):
    name: str
    arguments: Arguments = ""


class _Call(Shape):
    id: str | None = None
    function: _Function


class _Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts = Field([])
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Definition(Shape):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(Shape):
    type: str = "function"
    function: _Definition | None = None


class _Allowed(Shape):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _Choice(Shape):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: _Definition | None = None
    allowed_tools: _Allowed | None = None


class _Format(Shape):
    type: FormatKind
    json_schema: JsonSchema | None = None


class _Request(Settings):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)
    prompt_cache_key: str | None = None
    tools: list[_Tool] | None = None
    functions: None = None  # the form that `tools` replaced
    tool_choice: Annotated[_Choice | None, BeforeValidator(typed)] = None
    parallel_tool_calls: bool | None = None
    response_format: _Format | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json | None = None


def read(body: bytes, model: str) -> Exchange:
    request, warnings = decode(_Request, body), Warnings()
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs: it needs logprobs to be true", "top_logprobs")
    functions = []
    for n, tool in enumerate(request.tools or ()):
        if tool.function:
            functions.append(tool.function)
        elif tool.type == "function":
            raise missing(f"tools[{n}].function")
        else:
            skip_tool(tool.type, warnings)
    conversation = Conversation(
        tuple(_message(message, n, warnings) for n, message in enumerate(request.messages)),
        tuple(function_tool(f.name, f.description, f.parameters) for f in functions),
        request.chat_template_kwargs or {},
        id=request.prompt_cache_key or "",
    )
    form = request.response_format
    ask = GenerationRequest(
        conversation,
        request.sampling((request.top_logprobs or 0) if request.logprobs else None),
        request.max_completion_tokens or request.max_tokens,
        request.stop,
        list(warnings),
        effort=request.reasoning_effort,
        calls=_policy(request, {function.name for function in functions if function.strict}),
        format=read_format(form.type, form.json_schema, "response_format") if form else None,
    )
    return Exchange(ask, _Writer(model, request, bool(request.logprobs)), bool(request.stream))


def _message(message: _Message, index: int, warnings: Warnings) -> Message:
    if message.role != "assistant" and "content" not in message.model_fields_set:
        raise missing(f"messages[{index}].content")
    if message.role in ("system", "developer"):
        return Message("system", system_text(message.content, warnings))
    if message.role == "assistant":
        calls = (
            ToolCall(c.id or "", c.function.name, c.function.arguments)
            for c in message.tool_calls or ()
        )
        reasoning = message.reasoning_content or message.reasoning or ""
        return Message("assistant", text_of(message.content, warnings, ""), reasoning, tuple(calls))
    return Message(
        message.role, text_of(message.content, warnings), call_id=message.tool_call_id or ""
    )


def _policy(request: _Request, strict: set[str]) -> CallPolicy:
    choice = request.tool_choice or _Choice(type="auto")
    allowed: set[str] | None = set() if choice.type == "none" else None
    required = choice.type in ("required", "function")
    if choice.type == "function" and choice.function:
        allowed = {choice.function.name}
    elif choice.type == "allowed_tools" and choice.allowed_tools:
        allowed = {tool.function.name for tool in choice.allowed_tools.tools if tool.function}
        required = choice.allowed_tools.mode == "required"
    elif choice.type in ("function", "allowed_tools"):
        raise missing(f"tool_choice.{choice.type}")
    parallel = request.parallel_tool_calls is not False and choice.type != "function"
    return CallPolicy(allowed, required, parallel, strict)


class _Writer(ChoiceWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _calls = 0

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield self.chunk([self.choice({"delta": {"role": "assistant", "content": ""}})])

    def delta(self, event: Delta | None) -> Json:
        delta: Json = {}
        if isinstance(event, Text):
            delta = {"content": event.text}
        elif isinstance(event, Reasoning):
            delta = {"reasoning_content": event.text}
        elif isinstance(event, CallStart):
            delta = {
                "tool_calls": [{"index": self._calls, **_call(ToolCall(event.id, event.name, ""))}]
            }
            self._calls += 1
        elif isinstance(event, CallArguments):
            delta = {
                "tool_calls": [{"index": self._calls - 1, "function": {"arguments": event.text}}]
            }
        return {"delta": delta}

    def content(self, reply: Message) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message |= {"content": reply.text or None, "tool_calls": list(map(_call, reply.calls))}
        return {"message": message}

    def logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        content = [
            _entry(one) | {"top_logprobs": list(map(_entry, one.alternatives))} for one in logprobs
        ]
        return {"content": content, "refusal": None}


def _call(call: ToolCall) -> Json:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


def _entry(logprob: Logprob) -> Json:
    return {"token": token_text(logprob), "logprob": logprob.value, "bytes": list(logprob.piece)}
