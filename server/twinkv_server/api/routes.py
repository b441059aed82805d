"""Which API reads the body of which route."""

from . import chat, completions, messages, responses
from .memory import Memory
from .wire import Exchange

GENERATING = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
COUNTING = "/v1/messages/count_tokens"


def read_request(
    path: str, body: bytes, model: str, memory: Memory, thinks_unasked: bool
) -> Exchange:
    if path.startswith("/v1/messages"):
        return messages.read(body, model, memory, thinks_unasked)
    if path == "/v1/responses":
        return responses.read(body, model, memory)
    return (completions.read if path == "/v1/completions" else chat.read)(body, model)
