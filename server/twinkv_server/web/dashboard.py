"""Serves the dashboard's page, which may run only its own script and reach only its own server."""

import base64
import hashlib
from pathlib import Path

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

_PAGE = Path(__file__).with_suffix(".html").read_text("utf-8")


def _hash_of_element(tag: str) -> str:
    """The hash by which a content security policy allows the page's one element with this tag."""
    start = _PAGE.index(f"<{tag}>") + len(f"<{tag}>")
    end = _PAGE.index(f"</{tag}>", start)
    digest = hashlib.sha256(_PAGE[start:end].encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


_SECURITY_POLICY = "; ".join(
    [
        "default-src 'none'",
        f"script-src {_hash_of_element('script')}",
        f"style-src {_hash_of_element('style')}",
        "connect-src 'self'",
        "img-src data:",
        "form-action 'none'",
        "frame-ancestors 'none'",
    ]
)


async def dashboard_page(request: Request) -> Response:
    return HTMLResponse(_PAGE, headers={"content-security-policy": _SECURITY_POLICY})
