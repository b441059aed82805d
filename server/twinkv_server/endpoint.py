"""The life of a request, between its HTTP connection and the service."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from twinkv_common.errors import ContextOverflowError, RequestError

from .api.wire import Exchange, Json, Writer
from .events import CallBroken, Delta, Done, Failed
from .generation import Generation, generate
from .service import Service
from .worker import UnavailableError

HEARTBEAT_SECONDS = 5.0
_SSE = "text/event-stream"
_BROKEN_CALL = "the model wrote a malformed tool call, part of which had been sent; try again"


@dataclass(frozen=True)
class Endpoint:
    service: Service
    read: Callable[[bytes, str], Exchange]
    error_body: Callable[[Exception], Json]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = None
        try:
            body = await Request(scope, receive).body()
            exchange = await asyncio.to_thread(self.read, body, self.service.model.name)
            generation = await generate(self.service, exchange.ask)
        except ClientDisconnect:
            return
        except (RequestError, UnavailableError) as error:
            return await self._refusal(error, exchange)(scope, receive, send)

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
                await (await self._whole(generation, exchange.writer))(scope, receive, send)
        finally:
            watcher.cancel()
            generation.cancel()

    def _refusal(self, error: Exception, exchange: Exchange | None) -> Response:
        in_stream = exchange and exchange.stream and exchange.overflow_in_stream
        if exchange and in_stream and isinstance(error, ContextOverflowError):
            frames = [*exchange.writer.opening(error.tokens), *exchange.writer.failure(error)]
            return Response("".join(frames), media_type=_SSE)
        return JSONResponse(self.error_body(error), 400 if isinstance(error, RequestError) else 503)

    async def _whole(self, generation: Generation, writer: Writer) -> Response:
        events: list[Delta] = []
        while not isinstance(event := await generation.events.get(), Done | Failed):
            events.append(event)
        if isinstance(event, Failed):
            return JSONResponse(self.error_body(RuntimeError(event.message)), 500)
        return JSONResponse(writer.whole(events, event))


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
