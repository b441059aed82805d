"""The limits on a request. Each is far above what agents send, and is checked before slow work."""

import json
from collections.abc import Callable, Iterator

from twinkv_common.errors import ContextOverflowError, RefusedError, RequestError
from twinkv_common.history.conversation import Conversation

MAX_BODY_BYTES = 32 << 20
MAX_DEPTH = 100
MAX_VALUES = 2_000_000
MAX_MESSAGES = 20_000
MAX_TOOLS = 2_000

_SLICE_CHARACTERS = 1 << 16


def check_value_count(body: bytes) -> None:
    """Refuse JSON with too many values, since parsing holds the GIL for a time that they set."""
    if len(body) <= MAX_VALUES:
        return
    if body.count(b",") + body.count(b"[") + body.count(b"{") > MAX_VALUES:
        raise RefusedError(f"the body has more than {MAX_VALUES:,} commas and brackets", 413)


def check_counts(conversation: Conversation) -> None:
    """Refuse too many messages or tools. Each tool call counts as a message."""
    calls = sum(len(message.calls) for message in conversation.messages)
    if len(conversation.messages) + calls > MAX_MESSAGES:
        raise RequestError(f"messages: there are more than {MAX_MESSAGES:,}", "messages")
    if len(conversation.tools) > MAX_TOOLS:
        raise RequestError(f"tools: there are more than {MAX_TOOLS:,}", "tools")


def check_length(prompt: Conversation | str, count: Callable[[str], int], ctx: int) -> None:
    """Refuse a prompt of over twice the context, having tokenised only its start.

    `count` gives the number of tokens in a text. The error's size is estimated from that start.
    """
    texts = list(_rendered_texts(prompt))
    characters = sum(len(text) for text in texts)
    # A shorter prompt is cheap to tokenise in full, and the planner then checks its exact length.
    if characters < max(6 * ctx, _SLICE_CHARACTERS):
        return
    tokens_read = 0
    characters_read = 0
    for text in texts:
        for start in range(0, len(text), _SLICE_CHARACTERS):
            piece = text[start : start + _SLICE_CHARACTERS]
            tokens_read += count(piece)
            characters_read += len(piece)
            if tokens_read > 2 * ctx:
                raise ContextOverflowError(tokens_read * characters // characters_read, ctx)


def _rendered_texts(prompt: Conversation | str) -> Iterator[str]:
    """All of the prompt's texts but its reasoning, which a template may leave out."""
    if isinstance(prompt, str):
        yield prompt
        return
    for tool in prompt.tools:
        yield json.dumps(tool, ensure_ascii=False)
    yield prompt.prefill
    for message in prompt.messages:
        yield message.text
        for call in message.calls:
            yield call.arguments
