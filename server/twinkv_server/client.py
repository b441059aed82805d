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
    facts: dict[str, Any] = field(default_factory=dict)  # a twinkv server's own

    @staticmethod
    def at(url: str, any_server: bool = False) -> "Remote":
        url = url.rstrip("/").removesuffix("/v1")
        try:
            with _OPENER.open(f"{url}/v1/models", timeout=600) as response:  # it may be starting
                card = json.load(response)["data"][0]
            if any_server and "twinkv" not in card:
                return Remote(url, card["id"], 0)
            return Remote(url, card["id"], card["max_model_len"], card.get("twinkv", {}))
        except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
            raise StartupError(
                f"no{' twinkv' * (not any_server)} server answers at {url}"
                f" ({getattr(error, 'reason', error)}): start `twinkv serve`, or pass --url"
            ) from error

    def chat(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The chunks of a streamed reply."""
        data = json.dumps(body | {"model": self.model, "stream": True}).encode()
        headers = {"content-type": "application/json"}
        try:
            with _OPENER.open(
                urllib.request.Request(f"{self.url}/v1/chat/completions", data, headers)
            ) as lines:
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


def _message(body: Any) -> str:
    for key in ("error", "message"):
        body = body.get(key, body) if isinstance(body, dict) else body
    return str(body)
