"""Renders a `Conversation` with the model's own chat template."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace

from twinkv_common.errors import RequestError, StartupError
from twinkv_common.history.conversation import Conversation, Message
from twinkv_common.tokens import common_prefix

from ..tokenizing.tokenizer import Tokenizer
from .inputs import JsonObject, MessageConverter, escaped
from .jinja import compile_template
from .repair import fit_to_template
from .traits import probe_traits

# A template cannot render part of a conversation. So one of these placeholders replaces a message's
# text, and the whole rendering is split where it appears. They are random so that no client can
# write them.
_START = "x" + secrets.token_hex(12)
_END = "x" + secrets.token_hex(12)

_QUESTION = Message("user", "Why?")
_ANSWER = Message("assistant", "Because.")


class ChatTemplate:
    """A model's chat template with its tokenizer: the planner's `Renderer`.

    The threads of the pool share it. With `after`, a rendering starts where the text of the
    assistant message at that index ends.
    """

    def __init__(
        self, source: str, tokenizer: Tokenizer, special_tokens: Mapping[str, str]
    ) -> None:
        """`special_tokens` are variables such as `bos_token`. Raises `StartupError` if unusable."""
        self._template = compile_template(source)
        self._tokenizer = tokenizer
        self._converter = MessageConverter(tokenizer)
        self._special_tokens = special_tokens
        self.traits = probe_traits(source, self._try_run)
        self._check_renders_messages()

    def render(self, conversation: Conversation, after: int | None = None) -> list[int] | None:
        """The prompt's tokens. None if the template gives the message at `after` no place."""
        text = self._text_after(conversation, conversation.messages, after)
        if text is None:
            return None
        prefill = self._tokenizer.escape(conversation.prefill, keep_markup=True)
        return self._tokenizer.encode(text + prefill)

    def render_before(self, conversation: Conversation, index: int, after: int | None) -> list[int]:
        """The prompt's likely tokens up to the text of one message. Empty if that has no place."""
        messages = list(conversation.messages)
        messages[index] = replace(messages[index], text=_END)
        text = self._text_after(conversation, messages, after)
        if text is None or _END not in text:
            return []
        before, _, _ = text.partition(_END)
        return self._tokenizer.encode(before)

    def unstable_tail(self, conversation: Conversation) -> int:
        """How many of the prompt's last tokens the template leaves out of the next turn."""
        without_tools = replace(conversation, tools=())
        this_turn = self._tokenizer.encode(self._text(without_tools, [_QUESTION]))
        next_turn = self._tokenizer.encode(
            self._text(without_tools, [_QUESTION, _ANSWER, _QUESTION])
        )
        return len(this_turn) - common_prefix(this_turn, next_turn)

    def _check_renders_messages(self) -> None:
        advice = "pass a working one with --chat-template"
        try:
            text = self._text(Conversation(messages=()), [Message("user", _START)])
        except RequestError as error:
            raise StartupError(f"{error}: {advice}") from error
        if _START not in text:
            raise StartupError(f"the chat template leaves the messages out: {advice}")

    def _text_after(
        self, conversation: Conversation, messages: Sequence[Message], after: int | None
    ) -> str | None:
        if after is None:
            return self._text(conversation, messages)
        marked = [*messages[:after], Message("assistant", _START), *messages[after + 1 :]]
        try:
            text = self._text(conversation, marked)
        except RequestError:
            return None
        if text.count(_START) != 1:
            return None
        _, _, tail = text.partition(_START)
        return tail

    def _text(self, conversation: Conversation, messages: Sequence[Message]) -> str:
        """Render these messages with the conversation's tools and options."""
        tools = escaped(conversation.tools, self._tokenizer)
        converted = [self._converter.convert(message) for message in messages]
        fitted = fit_to_template(converted, tools, self.traits)
        if not tools or not self.traits.dialect:
            tools = None  # Without a dialect, the system text describes them.
        options = escaped(conversation.template_options, self._tokenizer)
        try:
            return self._run(fitted, tools, options)
        except Exception as error:  # A template is a program, and can raise anything.
            cause = " ".join(str(error).replace(_START, "").split())
            raise RequestError(
                f"the chat template refuses the messages ({cause})", "messages"
            ) from error

    def _run(
        self, messages: list[JsonObject], tools: list[JsonObject] | None, options: JsonObject
    ) -> str:
        # A request's options come first, so that they cannot replace the other variables.
        variables = {
            **options,
            **self._special_tokens,
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": True,
        }
        return self._template.render(variables)

    def _try_run(
        self, messages: list[JsonObject], tools: list[JsonObject] | None, options: JsonObject
    ) -> str:
        try:
            return self._run(messages, tools, options)
        except Exception:
            return ""
