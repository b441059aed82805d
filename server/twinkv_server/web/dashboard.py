"""Serves the dashboard's page, which may run its own script and reach its own server alone."""

import base64
import hashlib
from pathlib import Path

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

_PAGE = Path(__file__).with_suffix(".html").read_text("utf-8")


def _source(tag: str) -> str:
    content = _PAGE.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0]
    return (
        f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"
    )


_POLICY = (
    f"default-src 'none'; {_source('script')}; {_source('style')}; connect-src 'self';"
    " img-src data:; form-action 'none'; frame-ancestors 'none'"
)


async def dashboard_page(request: Request) -> Response:
    return HTMLResponse(_PAGE, headers={"content-security-policy": _POLICY})
