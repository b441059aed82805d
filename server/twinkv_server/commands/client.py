"""An HTTP client of a running server, for the commands that talk to one."""

import json
import os
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import click
import httpx

from twinkv_common.errors import StartupError

from ..flags import checks
from ..flags.options import flag

_MODELS_SECONDS = 600  # the server may be starting
_HEALTH_SECONDS = 3600  # twinkv answers when it has loaded
_MAX_REDIRECTS = 10
_HTTP_ERRORS = (httpx.HTTPError, httpx.InvalidURL)

# All requests share one client, since making one takes long enough to show in a benchmark.
_HTTP = httpx.Client(
    trust_env=False,  # a proxy set for the internet has no way to reach a local server
    verify=ssl.create_default_context(),  # the system's certificates, in place of httpx's own
    # A connection that is kept open may be closed by the server just as it is reused.
    limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
)


def _local_url() -> str:
    return f"http://127.0.0.1:{os.environ.get('TWINKV_PORT') or 8000}"


SERVER_FLAGS = (
    click.Option(
        ["--url"],
        type=checks.url,
        envvar="TWINKV_URL",
        default=_local_url,
        metavar="URL",
        help="the server (default: http://127.0.0.1:8000, or the port in TWINKV_PORT)",
    ),
    flag("--api-key", checks.keys, "the server's key", metavar="KEY"),
)


class ReplyError(Exception):
    """The server refused a request, or went away during it."""


@dataclass(frozen=True)
class Remote:
    """A server and the model that it serves. Any thread may use it."""

    url: str  # with no `/v1`
    model: str
    ctx: int  # 0 if the server does not say
    key: str = field(default="", repr=False)
    facts: dict[str, Any] = field(default_factory=dict)  # only a twinkv server has them

    @staticmethod
    def at(url: str, key: str | None = None, any_server: bool = False) -> "Remote":
        """Ask the server for its model. `key` may be a server's whole list: the first is used."""
        url = url.rstrip("/").removesuffix("/v1")
        key = (key or "").partition(",")[0]
        try:
            with _send(f"{url}/v1/models", key=key, timeout=_MODELS_SECONDS) as response:
                if response.status_code == 401:
                    raise StartupError(f"{url} needs a valid key: pass --api-key")
                if not response.is_success:
                    raise _no_server(url, response.reason_phrase, any_server)
                card = json.loads(response.read())["data"][0]
            if any_server and "twinkv" not in card:
                return Remote(url, model=card["id"], ctx=0, key=key)
            facts = card.get("twinkv", {})
            return Remote(url, model=card["id"], ctx=card["max_model_len"], key=key, facts=facts)
        except (*_HTTP_ERRORS, ValueError, LookupError, TypeError, AttributeError) as error:
            raise _no_server(url, str(error), any_server) from error

    def chat(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The chunks of a streamed reply. There is no timeout, since a prefill may be long."""
        url = f"{self.url}/v1/chat/completions"
        body = body | {"model": self.model, "stream": True}
        try:
            with _send(url, key=self.key, body=body, timeout=None) as response:
                if not response.is_success:
                    raise ReplyError(_refusal_message(response))
                yield from _chunks(response)
        except ValueError as error:
            raise ReplyError("the stream is not JSON") from error
        except _HTTP_ERRORS as error:
            raise ReplyError(f"the server is gone ({error})") from error


def is_healthy(url: str) -> bool:
    try:
        with _send(f"{url}/health", timeout=_HEALTH_SECONDS) as response:
            return response.is_success
    except _HTTP_ERRORS:
        return False


@contextmanager
def _send(
    url: str, *, timeout: float | None, key: str = "", body: dict[str, Any] | None = None
) -> Iterator[httpx.Response]:
    """A GET, or a POST of the body. Neither the key nor the body follows a redirect."""
    method = "GET"
    content = None
    # A compressed stream would arrive in bursts.
    headers = {"user-agent": "twinkv", "accept-encoding": "identity"}
    if key:
        headers["authorization"] = f"Bearer {key}"
    if body is not None:
        method = "POST"
        content = json.dumps(body).encode()  # httpx's own encoding fails on a lone surrogate
        headers["content-type"] = "application/json"
    extensions = {"timeout": httpx.Timeout(timeout).as_dict()}
    request = httpx.Request(method, url, headers=headers, content=content, extensions=extensions)

    response = _HTTP.send(request, stream=True)
    for _ in range(_MAX_REDIRECTS):
        redirect = response.next_request
        if redirect is None or redirect.method == "POST":
            break
        response.close()
        redirect.headers.pop("authorization", None)
        response = _HTTP.send(redirect, stream=True)
    with closing(response):
        yield response


def _chunks(response: httpx.Response) -> Iterator[dict[str, Any]]:
    for line in _lines(response):
        if line.startswith(b"data: [DONE]"):
            return
        if line.startswith(b"data: "):
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise ReplyError(_error_message(chunk))
            yield chunk
    raise ReplyError("the server closed the stream early")


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """httpx's `iter_lines` also splits at U+2028 and its like, which a JSON string may hold."""
    unfinished = b""
    for data in response.iter_bytes():
        *lines, unfinished = (unfinished + data).split(b"\n")
        yield from lines
    yield unfinished


def _no_server(url: str, cause: str, any_server: bool) -> StartupError:
    wanted = "server" if any_server else "twinkv server"
    return StartupError(
        f"no {wanted} answers at {url} ({cause}): start `twinkv serve`, or pass --url"
    )


def _refusal_message(response: httpx.Response) -> str:
    try:
        return _error_message(json.loads(response.read()))
    except ValueError:
        return f"HTTP Error {response.status_code}: {response.reason_phrase}"


def _error_message(body: Any) -> str:
    """Servers put the text in `error.message`, in `error` or in `message`."""
    for name in ("error", "message"):
        if isinstance(body, dict):
            body = body.get(name, body)
    return str(body)
