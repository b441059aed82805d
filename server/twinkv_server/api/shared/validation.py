"""Checks a request's JSON against its shape, and names the field at fault."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from twinkv_common.errors import RequestError

from ...json_input import parse_object


class Shape(BaseModel):
    """The fields of a JSON object. Types are not coerced, and unknown fields are ignored.

    Clients can see two things about a subclass: only its first bad field is reported, and the
    error for a value that is not an object quotes the name of the class.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


ShapeT = TypeVar("ShapeT", bound=Shape)


def decode(shape: type[ShapeT], body: bytes) -> ShapeT:
    """Parse a whole body and check it."""
    return validate(shape, parse_object(body))


def validate(shape: type[ShapeT], data: Any, path: str = "") -> ShapeT:
    """Check the part of a body that is at `path`, such as `input[2]`."""
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        field = _field_path(path, first["loc"])
        problem = first["msg"].removeprefix("Value error, ")
        raise RequestError(f"{field}: {problem}", field) from None


def _field_path(path: str, steps: Iterable[int | str]) -> str:
    for step in steps:
        if isinstance(step, int):
            path += f"[{step}]"
        else:
            path += f".{step}"
    return path.lstrip(".")


def missing(field: str) -> RequestError:
    """The error for a field that only some requests need, worded as pydantic would."""
    return RequestError(f"{field}: Field required", field)


def list_or_string(item_from_string: Callable[[str], Any]) -> BeforeValidator:
    """Lets a list field be a string or null. Unlike a union, this keeps error paths plain."""

    def as_list(value: Any) -> list[Any]:
        if value is None:
            return []
        if isinstance(value, str):
            return [item_from_string(value)]
        if isinstance(value, list):
            return value
        raise ValueError("Input should be a string or a list")

    return BeforeValidator(as_list)


def expand_type_name(value: Any) -> Any:
    """Reads `"auto"` as short for `{"type": "auto"}`."""
    if isinstance(value, str):
        return {"type": value}
    return value
