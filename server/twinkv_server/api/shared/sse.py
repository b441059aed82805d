"""Server-sent events."""

import json

from ...json_input import Json

# With any option, `json.dumps` would build a new encoder for every token.
_ENCODER = json.JSONEncoder(separators=(",", ":"))


def frame(data: Json, event: str = "") -> str:
    """One event of a stream, which is unnamed unless `event` is given."""
    if event:
        return f"event: {event}\ndata: {_ENCODER.encode(data)}\n\n"
    return f"data: {_ENCODER.encode(data)}\n\n"
