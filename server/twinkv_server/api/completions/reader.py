"""Reads a Completions request."""

from typing import Any, Literal

from pydantic import Field

from twinkv_common.engine import MAX_ALTERNATIVES
from twinkv_common.errors import RequestError

from ...events import GenerationRequest
from ..shared.fields import CompletionFields
from ..shared.validation import decode
from ..wire import Exchange, ReadContext
from .writer import CompletionsWriter

_DEFAULT_MAX_TOKENS = 16  # as at OpenAI


class _Body(CompletionFields):
    prompt: Any
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)
    # These features are not served, so only their neutral values pass.
    echo: Literal[False] | None = None
    suffix: Literal[""] | None = None
    best_of: Literal[1] | None = None


def read(data: bytes, context: ReadContext) -> Exchange:
    body = decode(_Body, data)
    request = GenerationRequest(
        prompt=_read_prompt(body.prompt),
        sampling=body.sampling(body.logprobs),
        max_tokens=body.max_tokens or _DEFAULT_MAX_TOKENS,
        stops=body.stop,
    )
    writer = CompletionsWriter(
        context.model,
        wants_logprobs=body.logprobs is not None,
        wants_usage_chunk=body.wants_usage_chunk,
    )
    return Exchange(request, writer, stream=bool(body.stream))


def _read_prompt(prompt: Any) -> str | list[int]:
    is_batch_of_one = (
        isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list)
    )
    if is_batch_of_one:
        prompt = prompt[0]
    if isinstance(prompt, str) and prompt:
        return prompt
    # `isinstance` would take `true` for a token id.
    if isinstance(prompt, list) and prompt and all(type(token) is int for token in prompt):
        return prompt
    raise RequestError(
        "prompt: give one text, or one list of token ids, that is not empty", "prompt"
    )
