"""What the client commands need of a running server."""

import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any

from twinkv_common.errors import StartupError

# A proxy set for the internet has no way to reach a local server.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ReplyError(Exception):
    """The server refused a request, or went away during it."""


@dataclass(frozen=True)
class Remote:
    url: str  # with no `/v1`
    model: str
    ctx: int
    key: str = field(default="", repr=False)
    facts: dict[str, Any] = field(default_factory=dict)  # a twinkv server's own

    @staticmethod
    def at(url: str, key: str | None = None, any_server: bool = False) -> "Remote":
        url, key = url.rstrip("/").removesuffix("/v1"), (key or "").partition(",")[0]
        request = urllib.request.Request(f"{url}/v1/models")
        try:
            with _OPENER.open(_signed(request, key), timeout=600) as response:  # it may be starting
                card = json.load(response)["data"][0]
            if any_server and "twinkv" not in card:
                return Remote(url, card["id"], 0, key)
            return Remote(url, card["id"], card["max_model_len"], key, card.get("twinkv", {}))
        except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
            if getattr(error, "code", None) == 401:
                raise StartupError(f"{url} needs a valid key: pass --api-key") from error
            raise StartupError(
                f"no{' twinkv' * (not any_server)} server answers at {url}"
                f" ({getattr(error, 'reason', error)}): start `twinkv serve`, or pass --url"
            ) from error

    def chat(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The chunks of a streamed reply."""
        data = json.dumps(body | {"model": self.model, "stream": True}).encode()
        headers = {"content-type": "application/json"}
        try:
            request = urllib.request.Request(f"{self.url}/v1/chat/completions", data, headers)
            with _OPENER.open(_signed(request, self.key)) as lines:
                for line in lines:
                    if line.startswith(b"data: [DONE]"):
                        return
                    if line.startswith(b"data: "):
                        if "error" in (chunk := json.loads(line[6:])):
                            raise ReplyError(_message(chunk))
                        yield chunk
        except urllib.error.HTTPError as error:
            try:
                message = _message(json.load(error))
            except ValueError:
                message = str(error)
            raise ReplyError(message) from error
        except ValueError as error:
            raise ReplyError("the stream is not JSON") from error
        except (OSError, HTTPException) as error:
            raise ReplyError(f"the server is gone ({error})") from error
        raise ReplyError("the server closed the stream early")


def is_healthy(url: str) -> bool:
    try:
        with _OPENER.open(f"{url}/health", timeout=3600):  # twinkv answers when it has loaded
            return True
    except (OSError, HTTPException):
        return False


def _signed(request: urllib.request.Request, key: str) -> urllib.request.Request:
    if key:
        request.add_unredirected_header("authorization", f"Bearer {key}")
    return request


def _message(body: Any) -> str:
    for key in ("error", "message"):
        body = body.get(key, body) if isinstance(body, dict) else body
    return str(body)
