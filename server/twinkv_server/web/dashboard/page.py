"""Serves the dashboard's page, which may run only its own scripts and reach only its own server.

The style sheet and the scripts are put into the page, so that one route needs no key, and the
content security policy can allow each of them by its hash.
"""

import base64
import hashlib
import re
from pathlib import Path

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

_STYLE_LINK = re.compile(r'<link rel="stylesheet" href="(.+?)">')
_SCRIPT_LINK = re.compile(r'<script src="(.+?)"></script>')


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def _with_files_inline(html: str) -> str:
    html = _STYLE_LINK.sub(lambda link: f"<style>{_read(link[1])}</style>", html)
    return _SCRIPT_LINK.sub(lambda link: f"<script>{_read(link[1])}</script>", html)


def _hashes(names: list[str]) -> str:
    """How a content security policy allows the inline elements that hold these files."""
    digests = [hashlib.sha256(_read(name).encode()).digest() for name in names]
    return " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)


_HTML = _read("index.html")
_PAGE = _with_files_inline(_HTML)
_SECURITY_POLICY = "; ".join(
    [
        "default-src 'none'",
        f"script-src {_hashes(_SCRIPT_LINK.findall(_HTML))}",
        f"style-src {_hashes(_STYLE_LINK.findall(_HTML))}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
    ]
)


async def dashboard_page(request: Request) -> Response:
    return HTMLResponse(_PAGE, headers={"content-security-policy": _SECURITY_POLICY})
