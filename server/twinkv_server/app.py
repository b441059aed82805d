"""The routes, and the life of a request between its HTTP connection and the service."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from twinkv_common.errors import RequestError

from .api import chat, completions, openai
from .api.wire import Exchange, Json, Writer
from .events import Done, Failed, Text
from .generation import Generation, generate
from .service import Service
from .worker import UnavailableError


def create_app(service: Service) -> Starlette:
    card = {
        "id": service.model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "twinkv",
        "max_model_len": service.limits.ctx,
    }

    async def models(request: Request) -> Response:
        return JSONResponse(card if request.path_params else {"object": "list", "data": [card]})

    async def health(request: Request) -> Response:
        healthy = service.worker.healthy
        body = {"status": "ok" if healthy else "failed", "backend": service.backend}
        return JSONResponse(body, 200 if healthy else 503)

    bare_errors = partial(openai.error_body, prompt_field="prompt")
    routes = [
        Route(
            "/v1/chat/completions",
            _Endpoint(service, chat.read, openai.error_body),
            methods=["POST"],
        ),
        Route(
            "/v1/completions", _Endpoint(service, completions.read, bare_errors), methods=["POST"]
        ),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/health", health),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    problem = RequestError(f"{error.detail}: {request.method} {request.url.path}")
    return JSONResponse(openai.error_body(problem), error.status_code, error.headers)


class _Endpoint:
    def __init__(
        self,
        service: Service,
        read: Callable[[bytes, str], Exchange],
        error_body: Callable[[Exception], Json],
    ) -> None:
        self._service, self._read, self._error_body = service, read, error_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await Request(scope, receive).body()
            exchange = await asyncio.to_thread(self._read, body, self._service.model.name)
            generation = await generate(self._service, exchange.ask)
        except ClientDisconnect:
            return
        except (RequestError, UnavailableError) as error:
            status = 400 if isinstance(error, RequestError) else 503
            return await JSONResponse(self._error_body(error), status)(scope, receive, send)

        async def cancel_on_hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            generation.cancel()

        watcher = asyncio.create_task(cancel_on_hang_up())
        try:
            if exchange.stream:
                frames = _frames(generation, exchange.writer)
                headers = {"cache-control": "no-cache"}
                await StreamingResponse(frames, 200, headers, "text/event-stream").stream_response(
                    send
                )
            else:
                await (await self._whole(generation, exchange.writer))(scope, receive, send)
        finally:
            watcher.cancel()
            generation.cancel()

    async def _whole(self, generation: Generation, writer: Writer) -> Response:
        *events, last = [event async for event in generation.events()]
        if isinstance(last, Failed):
            return JSONResponse(self._error_body(RuntimeError(last.message)), 500)
        assert isinstance(last, Done)
        return JSONResponse(writer.whole([e for e in events if isinstance(e, Text)], last))


async def _frames(generation: Generation, writer: Writer) -> AsyncIterator[str]:
    yield "".join(writer.opening())
    async for event in generation.events():
        yield "".join(
            writer.failure(RuntimeError(event.message))
            if isinstance(event, Failed)
            else writer.event(event)
        )
