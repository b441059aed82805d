"""Structured output, as Chat Completions and Responses request it."""

from typing import Literal

from pydantic import Field

from ...events import Format
from ...json_input import Json
from .validation import Shape, missing

FormatType = Literal["text", "json_object", "json_schema"]


class JsonSchema(Shape):
    definition: Json | None = Field(None, alias="schema")
    strict: bool | None = None


def read_format(format_type: FormatType, schema: JsonSchema | None, field: str) -> Format | None:
    """`field` is the API's name for the format, which errors quote."""
    if format_type == "text":
        return None
    if format_type == "json_object":
        return Format(schema={"type": "object"}, strict=True, field=field)
    if schema is None or schema.definition is None:
        raise missing(f"{field}.schema")
    return Format(schema=schema.definition, strict=schema.strict is not False, field=field)
