"""OpenAI's `/v1/completions`: a bare prompt, in which control strings are control tokens."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from twinkv_common.engine import MAX_ALTERNATIVES
from twinkv_common.errors import RequestError
from twinkv_common.history.conversation import Message

from ..events import Delta, GenerationRequest, Logprob, Text
from .choices import ChoiceWriter, Settings, token_text
from .wire import Exchange, Json, decode

_DEFAULT_MAX_TOKENS = 16  # as at OpenAI


class _Request(Settings):
    prompt: Any
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)
    echo: Literal[False] | None = None
    suffix: Literal[""] | None = None
    best_of: Literal[1] | None = None


def read(body: bytes, model: str) -> Exchange:
    request = decode(_Request, body)
    prompt = request.prompt
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        [prompt] = prompt
    is_tokens = isinstance(prompt, list) and all(type(token) is int for token in prompt)
    if not prompt or not (is_tokens or isinstance(prompt, str)):
        raise RequestError(
            "prompt: give one text, or one list of token ids, that is not empty", "prompt"
        )
    max_tokens = request.max_tokens or _DEFAULT_MAX_TOKENS
    ask = GenerationRequest(prompt, request.sampling(request.logprobs), max_tokens, request.stop)
    return Exchange(
        ask, _Writer(model, request, request.logprobs is not None), bool(request.stream)
    )


class _Writer(ChoiceWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    _offset = 0

    def content(self, reply: Message) -> Json:
        return {"text": reply.text}

    def delta(self, event: Delta | None) -> Json:
        return {"text": event.text if isinstance(event, Text) else ""}

    def logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        offsets = []
        for logprob in logprobs:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in logprob.piece)  # characters begun
        return {
            "tokens": list(map(token_text, logprobs)),
            "token_logprobs": [logprob.value for logprob in logprobs],
            "top_logprobs": [
                {token_text(a): a.value for a in one.alternatives} for one in logprobs
            ],
            "text_offset": offsets,
        }
