"""The routes."""

import asyncio
import time
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from twinkv_common.errors import ContextOverflowError, RequestError

from .api import chat, completions, messages, messages_writer, openai, responses
from .api.memory import Memory
from .endpoint import Endpoint
from .service import Service


def create_app(service: Service) -> Starlette:
    memory = Memory()
    # Anthropic's clients expect no thinking unless they ask for it.
    read_messages = partial(messages.read, memory=memory, thinks_unasked=bool(service.thinking))
    card = {
        "id": service.model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "twinkv",
        "max_model_len": service.limits.ctx,
    }

    async def models(request: Request) -> Response:
        now = card | {"twinkv": service.facts()}
        return JSONResponse(now if request.path_params else {"object": "list", "data": [now]})

    async def health(request: Request) -> Response:
        healthy = service.worker.healthy
        body = {"status": "ok" if healthy else "failed", "backend": service.backend.name}
        return JSONResponse(body, 200 if healthy else 503)

    def count(body: bytes) -> int:
        try:
            return len(
                service.prepare(read_messages(body, service.model.name).ask).plan.prompt.tokens
            )
        except ContextOverflowError as error:
            return error.tokens

    async def count_tokens(request: Request) -> Response:
        try:
            return JSONResponse(
                {"input_tokens": await asyncio.to_thread(count, await request.body())}
            )
        except RequestError as error:
            return JSONResponse(messages_writer.error_body(error), 400)

    endpoints = {
        "/v1/chat/completions": Endpoint(service, chat.read, openai.error_body),
        "/v1/completions": Endpoint(
            service, completions.read, partial(openai.error_body, prompt_field="prompt")
        ),
        "/v1/responses": Endpoint(
            service,
            partial(responses.read, memory=memory),
            partial(openai.error_body, prompt_field="input"),
        ),
        "/v1/messages": Endpoint(service, read_messages, messages_writer.error_body),
    }
    routes = [
        *(Route(path, endpoint, methods=["POST"]) for path, endpoint in endpoints.items()),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/health", health),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    problem = RequestError(f"{error.detail}: {request.method} {request.url.path}")
    anthropic = request.url.path.startswith("/v1/messages")
    body = messages_writer.error_body(problem) if anthropic else openai.error_body(problem)
    return JSONResponse(body, error.status_code, error.headers)
