"""An error as a whole HTTP response, in the words of the API that owns the route."""

from starlette.responses import JSONResponse, Response

from twinkv_common.errors import RequestError

from .routes import api_for

_HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def refusal(error: Exception, path: str, status: int = 500) -> Response:
    """`status` is for an error that has none of its own."""
    if isinstance(error, RequestError):
        status = error.status
    body = api_for(path).error_body(error)
    return JSONResponse(body, status_code=status, headers=_HEADERS_BY_STATUS.get(status))
