"""Errors in the shape that all of OpenAI's APIs use."""

from twinkv_common.errors import ContextOverflowError, RequestError

from ...json_input import Json

_CODES_BY_STATUS = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def openai_error_body(error: Exception, prompt_field: str) -> Json:
    """`prompt_field` is the API's name for the field that holds the prompt."""
    if isinstance(error, ContextOverflowError):
        message = _overflow_message(error, prompt_field)
        return _body(message, param=prompt_field, code="context_length_exceeded")
    if not isinstance(error, RequestError):
        return _body(str(error), error_type="server_error")

    param = error.field
    if param == "messages":
        param = prompt_field
    code = _CODES_BY_STATUS.get(error.status)
    if param == "previous_response_id":
        code = "previous_response_not_found"
    return _body(str(error), param=param, code=code)


def _overflow_message(error: ContextOverflowError, prompt_field: str) -> str:
    """Agents recognise these wordings, and respond by compacting their history."""
    message = (
        f"This model's maximum context length is {error.limit} tokens. However, your"
        f" {prompt_field} resulted in {error.tokens} tokens, which leaves no room for a reply."
    )
    if prompt_field == "input":
        return f"Your input exceeds the context window of this model. {message}"
    return message


def _body(
    message: str,
    *,
    error_type: str = "invalid_request_error",
    param: str | None = None,
    code: str | None = None,
) -> Json:
    return {"error": {"message": message, "type": error_type, "param": param, "code": code}}
