"""Receives a request's body."""

import asyncio

from starlette.requests import Request

from twinkv_common.errors import RefusedError

from ..limits import MAX_BODY_BYTES

_MAX_UPLOAD_SECONDS = 120  # an upload holds a place in the queue
_BODY_TOO_LARGE = f"the body is larger than {MAX_BODY_BYTES >> 20} MiB"


async def read_body(request: Request) -> bytes:
    """Receive a body, within the limits on its size and its time."""
    declared_size = request.headers.get("content-length", "")
    if declared_size.isdecimal() and int(declared_size) > MAX_BODY_BYTES:
        raise RefusedError(_BODY_TOO_LARGE, 413)
    chunks = []
    size = 0
    try:
        async with asyncio.timeout(_MAX_UPLOAD_SECONDS):
            async for chunk in request.stream():
                size += len(chunk)
                if size > MAX_BODY_BYTES:
                    raise RefusedError(_BODY_TOO_LARGE, 413)
                chunks.append(chunk)
    except TimeoutError:
        raise RefusedError(f"the body took over {_MAX_UPLOAD_SECONDS} s to arrive", 408) from None
    return b"".join(chunks)
