"""What the APIs have in common: checked JSON in, and JSON or server-sent events out."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from twinkv_common.errors import RequestError

from ..events import Ask, Done, Text
from ..json_input import repaired

Json = dict[str, Any]

# Claude Code opens its system text with this line, which changes with every request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


class Shape(BaseModel):
    """Types are not coerced, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


S = TypeVar("S", bound=Shape)


class Writer(Protocol):
    """Words one reply in one API. `opening`, `event` and `failure` give frames of a stream."""

    def whole(self, events: list[Text], done: Done) -> Json: ...

    def opening(self) -> Iterable[str]: ...

    def event(self, event: Text | Done) -> Iterable[str]: ...

    def failure(self, error: Exception) -> Iterable[str]: ...


@dataclass(frozen=True)
class Exchange:
    ask: Ask
    writer: Writer
    stream: bool


def decode(shape: type[S], body: bytes) -> S:
    try:
        data = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise RequestError("the body must be a JSON object")
    try:
        return shape.model_validate(repaired(data))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"])[1:]
        raise RequestError(f"{path}: {first['msg'].removeprefix('Value error, ')}", path) from None


def or_string(wrap: Any) -> BeforeValidator:
    """Lets a list field be a string or null. Unlike a union, it keeps error paths plain."""

    def as_list(value: Any) -> Any:
        if value is not None and not isinstance(value, str | list):
            raise ValueError("Input should be a string or a list")
        return [wrap(value)] if isinstance(value, str) else value or []

    return BeforeValidator(as_list)


def join_blocks(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


def system_text(text: str) -> str:
    return _BILLING_LINE.sub("", text)


def frame(data: Mapping[str, Any]) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
