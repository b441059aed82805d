"""What the APIs have in common: checked JSON in, and JSON or server-sent events out."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Protocol, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from twinkv_common.errors import RequestError

from ..events import Delta, Done, GenerationRequest
from ..json_input import repaired
from ..limits import MAX_DEPTH, check_values

Json = dict[str, Any]


class Shape(BaseModel):
    """Types are not coerced, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


S = TypeVar("S", bound=Shape)


class Writer(Protocol):
    """Words one reply in one API. All but `whole` give frames of a stream."""

    def whole(self, events: list[Delta], done: Done) -> Json: ...

    def opening(self, prompt_tokens: int) -> Iterable[str]: ...

    def heartbeat(self) -> Iterable[str]: ...

    def event(self, event: Delta | Done) -> Iterable[str]: ...

    def failure(self, error: Exception) -> Iterable[str]: ...


@dataclass(frozen=True)
class Exchange:
    ask: GenerationRequest
    writer: Writer
    stream: bool
    overflow_in_stream: bool = False  # Codex reads an overflow only from an event


def decode(shape: type[S], body: bytes) -> S:
    check_values(body)
    try:
        data = json.loads(body)
    except RecursionError:
        raise RequestError(f"the body nests more than {MAX_DEPTH} levels deep") from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise RequestError("the body must be a JSON object")
    return check(shape, repaired(data))


def check(shape: type[S], data: Any, where: str = "") -> S:
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"])
        path = (where + path).lstrip(".")
        raise RequestError(f"{path}: {first['msg'].removeprefix('Value error, ')}", path) from None


def or_string(wrap: Any) -> BeforeValidator:
    """Lets a list field be a string or null. Unlike a union, it keeps error paths plain."""

    def as_list(value: Any) -> Any:
        if value is not None and not isinstance(value, str | list):
            raise ValueError("Input should be a string or a list")
        return [wrap(value)] if isinstance(value, str) else value or []

    return BeforeValidator(as_list)


def typed(value: Any) -> Any:
    """Lets an object that has only a type be given as that type's name."""
    return {"type": value} if isinstance(value, str) else value


def missing(field: str) -> RequestError:
    return RequestError(f"{field}: Field required", field)


Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    Field(max_length=64),
    or_string(str),
    AfterValidator(lambda stops: list(filter(None, stops))),
]


class SamplingFields(Shape):
    model: str | None = None
    stream: bool | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=-1, le=2**24)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    seed: int | None = None

    def sampling(self) -> Json:
        names = set(SamplingFields.model_fields) - {"model", "stream"}
        given = self.model_dump(include=names, exclude_none=True)
        if self.temperature and self.temperature < 1e-5:  # it would round to 0 on the device
            given["temperature"] = 0
        return given


def frame(data: Mapping[str, Any], event: str = "") -> str:
    head = f"event: {event}\n" if event else ""
    return f"{head}data: {json.dumps(data, separators=(',', ':'))}\n\n"
