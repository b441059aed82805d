"""Renders a `Conversation` with the model's own chat template."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any

from twinkv_common.cache.tree import common_prefix
from twinkv_common.errors import RequestError, StartupError
from twinkv_common.history.conversation import Conversation, Message, ToolCall

from ..json_input import repaired
from ..tokenizing.tokenizer import Tokenizer
from .jinja import compile_template
from .repair import fit
from .traits import Plain, Traits

# Stand-ins for a message's text, found again in the rendering.
_FROM, _UNTIL = (f"x{secrets.token_hex(12)}" for _ in range(2))
_QUESTION, _ANSWER = Message("user", "Why?"), Message("assistant", "Because.")


class ChatTemplate:
    """The core's `Renderer`."""

    def __init__(
        self, source: str, tokenizer: Tokenizer, special_tokens: Mapping[str, str]
    ) -> None:
        self._template = compile_template(source)
        self._tokenizer = tokenizer
        self._special_tokens = special_tokens
        self.traits = Traits.of(source, self._probe)
        try:
            if _FROM not in self._text(Conversation(()), [Message("user", _FROM)]):
                raise RequestError("the chat template leaves the messages out")
        except RequestError as error:
            raise StartupError(f"{error}: pass a working one with --chat-template") from error

    def render(self, conversation: Conversation, after: int | None = None) -> list[int] | None:
        text = self._text_after(conversation, conversation.messages, after)
        prefill = self._tokenizer.escape(conversation.prefill, keep_markup=True)
        return None if text is None else self._tokenizer.encode(text + prefill)

    def render_before(self, conversation: Conversation, index: int, after: int | None) -> list[int]:
        messages = list(conversation.messages)
        messages[index] = replace(messages[index], text=_UNTIL)
        text = self._text_after(conversation, messages, after) or ""
        return self._tokenizer.encode(text[: max(text.find(_UNTIL), 0)])

    def unstable_tail(self, conversation: Conversation) -> int:
        bare = replace(conversation, tools=())
        now, later = (
            self._tokenizer.encode(self._text(bare, messages))
            for messages in ([_QUESTION], [_QUESTION, _ANSWER, _QUESTION])
        )
        return len(now) - common_prefix(now, later)

    def _text_after(
        self, conversation: Conversation, messages: Sequence[Message], after: int | None
    ) -> str | None:
        if after is None:
            return self._text(conversation, messages)
        # Templates cannot render a tail alone, so render it all and cut at a stand-in reply.
        stand_in = [*messages[:after], Message("assistant", _FROM), *messages[after + 1 :]]
        try:
            _, *tails = self._text(conversation, stand_in).split(_FROM)
        except RequestError:
            return None
        return tails[0] if len(tails) == 1 else None

    def _text(self, conversation: Conversation, messages: Sequence[Message]) -> str:
        tools = self._escaped(conversation.tools)
        plain = fit(list(map(self._plain, messages)), tools, self.traits)
        options = self._escaped(conversation.template_options)
        try:
            return self._run(plain, tools if tools and self.traits.dialect else None, options)
        except Exception as error:  # a template is a program, and can raise anything
            cause = " ".join(str(error).replace(_FROM, "").split())
            raise RequestError(
                f"the chat template refuses the messages ({cause})", "messages"
            ) from error

    def _run(self, messages: list[Plain], tools: list[Plain] | None, options: Plain) -> str:
        given = {"messages": messages, "tools": tools, "add_generation_prompt": True}
        return self._template.render({**options, **self._special_tokens, **given})

    def _probe(self, messages: list[Plain], tools: list[Plain] | None, options: Plain) -> str:
        try:
            return self._run(messages, tools, options)
        except Exception:
            return ""

    def _plain(self, message: Message) -> dict[str, Any]:
        # Replies and system text may use the model's markup. Files and users may not.
        own_voice = message.role in ("assistant", "system")
        plain: dict[str, Any] = {
            "role": message.role,
            "content": self._tokenizer.escape(message.text, keep_markup=own_voice),
        }
        if message.reasoning:
            plain["reasoning_content"] = self._tokenizer.escape(message.reasoning, keep_markup=True)
        if message.calls:
            plain["tool_calls"] = self._escaped([_plain_call(call) for call in message.calls])
        if message.role == "tool":
            plain["tool_call_id"] = _short_id(message.call_id)
        return plain

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.escape(value)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list | tuple) else value


def _short_id(call_id: str) -> str:
    """Mistral's templates insist on nine letters or digits."""
    return blake2b(call_id.encode()).hexdigest()[:9]


def _plain_call(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = repaired(json.loads(call.arguments or "{}"))
    except (ValueError, RecursionError, RequestError):
        arguments = call.arguments
    if not isinstance(arguments, dict):  # templates iterate over the arguments
        arguments = {"input": arguments}
    return {
        "id": _short_id(call.id),
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }
