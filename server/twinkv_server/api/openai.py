"""What OpenAI's APIs share: errors and output formats."""

from typing import Literal

from pydantic import Field

from twinkv_common.errors import ContextOverflowError, RequestError

from ..events import Format
from .wire import Json, Shape, missing

FormatKind = Literal["text", "json_object", "json_schema"]


class JsonSchema(Shape):
    definition: Json | None = Field(None, alias="schema")
    strict: bool | None = None


def read_format(kind: FormatKind, given: JsonSchema | None, field: str) -> Format | None:
    if kind != "json_schema":
        return None if kind == "text" else Format({"type": "object"}, True, field)
    if not given or given.definition is None:
        raise missing(f"{field}.schema")
    return Format(given.definition, given.strict is not False, field)


def error_body(error: Exception, prompt_field: str = "messages") -> Json:
    message, param, code = str(error), None, None
    if isinstance(error, ContextOverflowError):
        # Agents recognise these wordings, and compact their history.
        message = (
            f"This model's maximum context length is {error.limit} tokens. However, your"
            f" {prompt_field} resulted in {error.tokens} tokens, which leaves no room for a reply."
        )
        if prompt_field == "input":
            message = f"Your input exceeds the context window of this model. {message}"
        param, code = prompt_field, "context_length_exceeded"
    elif isinstance(error, RequestError):
        param = prompt_field if error.field == "messages" else error.field
        code = "previous_response_not_found" if param == "previous_response_id" else None
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(error.status, code)
    kind = "invalid_request_error" if isinstance(error, RequestError) else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
