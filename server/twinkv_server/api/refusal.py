"""An error as a whole response, in the words of the API whose route was asked."""

from starlette.responses import JSONResponse, Response

from twinkv_common.errors import RequestError

from . import messages_writer, openai

_PROMPT_FIELDS = {"/v1/completions": "prompt", "/v1/responses": "input"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def refusal(error: Exception, path: str, status: int = 500) -> Response:
    status = error.status if isinstance(error, RequestError) else status
    if path.startswith("/v1/messages"):
        body = messages_writer.error_body(error)
    else:
        body = openai.error_body(error, _PROMPT_FIELDS.get(path, "messages"))
    return JSONResponse(body, status, _HEADERS.get(status))
