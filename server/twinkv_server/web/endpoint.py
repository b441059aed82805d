"""The life of a request, between its HTTP connection and the service."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import replace

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from twinkv_common.errors import ContextOverflowError, RefusedError, RequestError

from ..api.memory import Memory
from ..api.refusal import refusal
from ..api.routes import read_request
from ..api.wire import Exchange, Writer
from ..events import CallBroken, Delta, Done, Failed
from ..limits import read_body
from ..runtime.generation import Generation, generate
from ..runtime.service import Service
from ..runtime.worker import UnavailableError

HEARTBEAT_SECONDS = 5.0
_SSE = "text/event-stream"
_BROKEN_CALL = "the model wrote a malformed tool call, part of which had been sent; try again"


class Endpoint:
    """Serves all the routes that generate."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._memories = defaultdict[str, Memory](lambda: Memory(service.replica))
        self._preparing = 0

    def read(self, path: str, tenant: str, body: bytes) -> Exchange:
        service = self._service
        # Anthropic's clients expect no thinking unless they ask for it.
        exchange = read_request(
            path, body, service.model.name, self._memories[tenant], bool(service.thinking)
        )
        return replace(exchange, ask=replace(exchange.ask, tenant=tenant))

    @contextmanager
    def place_in_queue(self) -> Iterator[None]:
        """Held until the request is with the scheduler. A slow reader then holds none."""
        service = self._service
        if self._preparing + service.monitor.in_flight >= service.limits.lanes + service.max_queue:
            raise RefusedError("the queue is full: try again shortly", 429)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, path = None, scope["path"]
        try:
            with self.place_in_queue():
                body = await read_body(Request(scope, receive))
                exchange = await asyncio.to_thread(self.read, path, scope["tenant"], body)
                generation = await generate(
                    self._service, replace(exchange.ask, moved=scope.get("moved"))
                )
        except ClientDisconnect:
            return
        except (RequestError, UnavailableError) as error:
            self._service.monitor.count("refused")
            return await _refusal(error, path, exchange)(scope, receive, send)

        async def cancel_on_hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            generation.cancel()

        watcher = asyncio.create_task(cancel_on_hang_up())
        try:
            if exchange.stream:
                frames = _frames(generation, exchange.writer)
                headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
                await StreamingResponse(frames, 200, headers, _SSE).stream_response(send)
            else:
                await (await _whole(generation, exchange.writer, path))(scope, receive, send)
        finally:
            watcher.cancel()
            generation.cancel()


def _refusal(error: Exception, path: str, exchange: Exchange | None) -> Response:
    in_stream = exchange and exchange.stream and exchange.overflow_in_stream
    if exchange and in_stream and isinstance(error, ContextOverflowError):
        frames = [*exchange.writer.opening(error.tokens), *exchange.writer.failure(error)]
        return Response("".join(frames), media_type=_SSE)
    return refusal(error, path, 503)


async def _whole(generation: Generation, writer: Writer, path: str) -> Response:
    events: list[Delta] = []
    while not isinstance(last := await generation.events.get(), Done | Failed):
        events.append(last)
    if isinstance(last, Failed):
        return refusal(RuntimeError(last.message), path, last.status)
    return await asyncio.to_thread(lambda: JSONResponse(writer.whole(events, last)))


async def _frames(generation: Generation, writer: Writer) -> AsyncIterator[str]:
    clock = asyncio.get_running_loop().time
    yield "".join(writer.opening(generation.prompt_tokens))
    due, broken = clock() + HEARTBEAT_SECONDS, False
    while True:
        try:
            async with asyncio.timeout_at(due):
                event = await generation.events.get()
        except TimeoutError:
            frames = writer.heartbeat()
        else:
            broken |= isinstance(event, CallBroken)
            # A call cannot be taken back, and only an error keeps every client from running it.
            if isinstance(event, Failed) or (broken and isinstance(event, Done)):
                message = event.message if isinstance(event, Failed) else _BROKEN_CALL
                yield "".join(writer.failure(RuntimeError(message)))
                return
            frames = writer.event(event)
            if isinstance(event, Done):
                yield "".join(frames)
                return
        if text := "".join(frames):
            yield text
            due = clock() + HEARTBEAT_SECONDS
