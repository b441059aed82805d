"""The one port in front of the replicas. It expects `guarded` in front of it."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from twinkv_common.errors import RefusedError, RequestError
from twinkv_common.scheduling.routing import Router

from ..api.refusal import refusal
from ..api.routes import COUNTING, GENERATING
from ..limits import read_body
from ..runtime.worker import STOPPING, UnavailableError
from ..settings import Settings
from ..web.dashboard import dashboard_page
from .affinity import Affinity, read_affinity
from .merge import merged_metrics, merged_state
from .replica import Forwarded

log = logging.getLogger("twinkv")

_PING_SECONDS, _SILENCE_SECONDS = 0.5, 3.0


class _UnreachedError(Exception):
    """The request did not get to the replica, so another may have it."""


class Gateway:
    def __init__(self, settings: Settings, replicas: Sequence[Any]) -> None:
        self._tags, self._replicas = settings.transient_tag, replicas
        self._streams = [replica.options(stream=True) for replica in replicas]
        self._router = Router(len(replicas), settings.parallel)
        self._down = [asyncio.Event() for _ in replicas]
        self._watchers: list[asyncio.Task[None]] = []
        self._relays: set[asyncio.Task[None]] = set()
        self._places, self._stopping = (
            len(replicas) * (settings.parallel + settings.max_queue),
            False,
        )

    def cut_off(self) -> None:
        """End the requests in flight with an error. Any thread may call this."""
        self._stopping = True
        for relay in list(self._relays):
            relay.get_loop().call_soon_threadsafe(relay.cancel)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._watchers:
            self._watchers = [asyncio.create_task(self._watch(n)) for n in range(len(self._down))]
        if scope["type"] != "http":
            return
        request, path = Request(scope, receive), scope["path"]
        try:
            if scope["method"] == "POST" and path in (*GENERATING, COUNTING):
                if not self._places:
                    raise RefusedError("the queue is full: try again shortly", 429)
                self._places -= 1
                try:
                    return await self._route(request, send)
                finally:
                    self._places += 1
            response = await self._answer(
                request, Forwarded(scope["method"], path, scope["tenant"])
            )
        except ClientDisconnect:
            return
        except (RequestError, UnavailableError) as error:
            response = refusal(error, path, 503)
        await response(scope, receive, send)

    async def _route(self, request: Request, send: Send) -> None:
        body, path, tenant = (
            await read_body(request),
            request.scope["path"],
            request.scope["tenant"],
        )
        affinity = await asyncio.to_thread(read_affinity, path, body, tenant, self._tags)
        relay = asyncio.create_task(
            self._relay(Forwarded("POST", path, tenant, body), affinity, send)
        )
        self._relays.add(relay)
        hang_up = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([relay, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if relay.done():
                relay.result()
        finally:
            self._relays.remove(relay)
            relay.cancel()
            hang_up.cancel()

    async def _relay(self, request: Forwarded, affinity: Affinity, send: Send) -> None:
        for _ in self._replicas:
            if not (placed := self._router.place(affinity.key, affinity.pinned)):
                break
            begun = ended = False
            exchange = self._exchange(placed.replica, request._replace(moved=placed.moved))
            try:
                async with aclosing(exchange):
                    async for message in exchange:
                        begun = True
                        ended = "body" in message and not message.get("more_body")
                        await send(message)
            except _UnreachedError:
                continue
            except (UnavailableError, asyncio.CancelledError) as cause:
                if not self._stopping and not isinstance(cause, UnavailableError):
                    raise  # the client has hung up
                error = UnavailableError(STOPPING if self._stopping else str(cause))
                if not begun:
                    raise error from cause
                if not ended:
                    frames = "".join(affinity.writer.failure(error)).encode()
                    await send({"type": "http.response.body", "body": frames})
            finally:
                self._router.done(placed.replica)
            return
        raise UnavailableError("no replica is up; try again")

    async def _exchange(self, number: int, request: Forwarded) -> AsyncGenerator[Message, None]:
        stream, arrived = self._streams[number].exchange.remote(request), False
        # Serve would hold a request for a dead replica until another has loaded the model.
        waits = [
            asyncio.ensure_future(anext(stream)),
            asyncio.ensure_future(self._down[number].wait()),
        ]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            waits[0].result()
            arrived = True
            async for messages in stream:
                for message in messages:
                    yield message
        except Exception as error:  # Ray has many for a lost process
            self._mark(number, up=False)
            if not arrived:
                raise _UnreachedError from error
            raise UnavailableError(
                f"replica {number} stopped in this request; try again"
            ) from error
        finally:
            for wait in waits:
                wait.cancel()
            stream.cancel()

    async def _answer(self, request: Request, forwarded: Forwarded) -> Response:
        up, path = sorted(self._router.up), forwarded.path
        if path == "/":
            return await dashboard_page(request)
        if path == "/health":
            body = {"status": "ok" if up else "failed", "replicas": len(self._replicas), "up": up}
            return JSONResponse(body, 200 if up else 503)
        merge = {"/metrics": merged_metrics, "/dashboard.json": merged_state}.get(path)
        answers = {}
        for asked in [up] if merge else [[number] for number in up]:
            results = await asyncio.gather(*(self._fetch(n, forwarded) for n in asked))
            if answers := {n: found for n, found in zip(asked, results, strict=True) if found}:
                break
        if not answers:
            raise UnavailableError("no replica is up; try again")
        first = next(iter(answers.values()))
        return (
            merge({n: bytes(a.body) for n, a in answers.items()})
            if merge and first.status_code == 200
            else first
        )

    async def _fetch(self, number: int, request: Forwarded) -> Response | None:
        try:
            head, *parts = [message async for message in self._exchange(number, request)]
        except (_UnreachedError, UnavailableError):
            return None
        headers = {name.decode(): value.decode() for name, value in head["headers"]}
        return Response(b"".join(part["body"] for part in parts), head["status"], headers)

    async def _watch(self, number: int) -> None:
        while True:
            ping = self._replicas[number].is_healthy.remote()
            try:
                up = await asyncio.wait_for(ping, _SILENCE_SECONDS)
            except Exception:
                ping.cancel()
                up = False
            self._mark(number, up)
            await asyncio.sleep(_PING_SECONDS)

    def _mark(self, number: int, up: bool) -> None:
        if up != (number in self._router.up):
            log.warning("replica %d is %s", number, "up" if up else "down")
            self._router.up ^= {number}
            self._down[number].clear() if up else self._down[number].set()
