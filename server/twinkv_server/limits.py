"""The limits on a request. Each is far above what agents send, and is checked before slow work."""

import asyncio
import json
from collections.abc import Callable, Iterator

from starlette.requests import Request

from twinkv_common.errors import ContextOverflowError, RefusedError, RequestError
from twinkv_common.history.conversation import Conversation

MAX_BODY_BYTES = 32 << 20
MAX_DEPTH = 100
MAX_VALUES = 2_000_000
MAX_MESSAGES = 20_000
MAX_TOOLS = 2_000
_UPLOAD_SECONDS = 120
_SLICE = 1 << 16  # characters


async def read_body(request: Request) -> bytes:
    declared, parts, size = request.headers.get("content-length", ""), [], 0
    if not declared.isdecimal() or int(declared) <= MAX_BODY_BYTES:
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):  # it holds a place in the queue
                async for part in request.stream():
                    if (size := size + len(part)) > MAX_BODY_BYTES:
                        break
                    parts.append(part)
                else:
                    return b"".join(parts)
        except TimeoutError:
            raise RefusedError(f"the body took over {_UPLOAD_SECONDS} s to arrive", 408) from None
    raise RefusedError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB", 413)


def check_values(body: bytes) -> None:
    """Parsing holds the interpreter's lock, for a time that follows the number of values."""
    if len(body) > MAX_VALUES and sum(map(body.count, b",[{")) > MAX_VALUES:
        raise RefusedError(f"the body has more than {MAX_VALUES:,} commas and brackets", 413)


def check_counts(conversation: Conversation) -> None:
    for field, count, most in (
        ("messages", sum(1 + len(m.calls) for m in conversation.messages), MAX_MESSAGES),
        ("tools", len(conversation.tools), MAX_TOOLS),
    ):
        if count > most:
            raise RequestError(f"{field}: there are more than {most:,}", field)


def check_length(prompt: Conversation | str, count: Callable[[str], int], ctx: int) -> None:
    """Refuse a prompt of over twice the context from its start alone, with its size estimated."""
    texts = [prompt] if isinstance(prompt, str) else list(_texts(prompt))
    characters, tokens, read = sum(map(len, texts)), 0, 0
    if characters < max(6 * ctx, _SLICE):
        return
    for text in texts:
        for start in range(0, len(text), _SLICE):
            part = text[start : start + _SLICE]
            tokens, read = tokens + count(part), read + len(part)
            if tokens > 2 * ctx:
                raise ContextOverflowError(tokens * characters // read, ctx)


def _texts(conversation: Conversation) -> Iterator[str]:
    """All but reasoning, which a template may leave out."""
    yield from (json.dumps(tool, ensure_ascii=False) for tool in conversation.tools)
    yield conversation.prefill
    for message in conversation.messages:
        yield message.text
        yield from (call.arguments for call in message.calls)
