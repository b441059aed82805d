"""The one port in front of the replicas."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from twinkv_common.errors import RequestError
from twinkv_common.scheduling.routing import Router

from ..api.refusal import refusal
from ..api.routes import COUNT_TOKENS_PATH, GENERATION_PATHS
from ..api.wire import Writer
from ..runtime.worker import STOPPING, UnavailableError
from ..settings import Settings
from ..web.body import read_body
from ..web.dashboard import dashboard_page
from ..web.queue_limit import QueueLimit
from .affinity import Affinity, read_affinity
from .link import Forwarded, Link, UnreachedError
from .merge import merged_metrics, merged_state

_NONE_UP = "no replica is up; try again"

_Merge = Callable[[Mapping[int, bytes]], Response]
_MERGED_PATHS: dict[str, _Merge] = {"/metrics": merged_metrics, "/dashboard.json": merged_state}


class Gateway:
    """An ASGI application that sends each conversation to its own replica.

    It expects `guarded` in front of it. Only the event loop uses it, but for `abort_requests`.
    """

    def __init__(self, settings: Settings, handles: Sequence[Any]) -> None:
        self._transient_tags = settings.transient_tag
        self._router = Router(len(handles), settings.parallel)
        self._links = [Link(number, handle, self._router) for number, handle in enumerate(handles)]
        self._queue = QueueLimit(len(handles) * (settings.parallel + settings.max_queue))
        self._watchers: list[asyncio.Task[None]] = []
        self._relays: set[asyncio.Task[None]] = set()
        self._stopping = False

    def abort_requests(self) -> None:
        """End the requests in flight with an error. Any thread may call this."""
        self._stopping = True
        for relay in list(self._relays):
            relay.get_loop().call_soon_threadsafe(relay.cancel)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._watchers:  # there may be no event loop before the first call
            self._watchers = [asyncio.create_task(link.watch()) for link in self._links]
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        path = scope["path"]
        try:
            if request.method == "POST" and path in (*GENERATION_PATHS, COUNT_TOKENS_PATH):
                with self._queue.place():
                    await self._route(request, send)
                return
            response = await self._answer(request)
        except ClientDisconnect:
            return
        except (RequestError, UnavailableError) as error:
            response = refusal(error, path, 503)
        await response(scope, receive, send)

    async def _route(self, request: Request, send: Send) -> None:
        """Serve a request that belongs to a conversation, until it ends or the client hangs up."""
        path = request.scope["path"]
        tenant = request.scope["tenant"]
        body = await read_body(request)
        affinity = await asyncio.to_thread(read_affinity, path, body, tenant, self._transient_tags)
        forwarded = Forwarded(method="POST", path=path, tenant=tenant, body=body)
        relay = asyncio.create_task(self._relay(forwarded, affinity, send))
        hang_up = asyncio.ensure_future(request.receive())
        self._relays.add(relay)
        try:
            await asyncio.wait([relay, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if relay.done():
                relay.result()
        finally:
            self._relays.remove(relay)
            relay.cancel()
            hang_up.cancel()

    async def _relay(self, request: Forwarded, affinity: Affinity, send: Send) -> None:
        """A request that does not reach its replica goes to the router's next choice."""
        for _ in self._links:
            placement = self._router.place(affinity.key, affinity.pinned)
            if not placement:
                break
            try:
                await self._relay_from(
                    self._links[placement.replica],
                    request._replace(moved=placement.moved),
                    _Reply(send, affinity.writer),
                )
                return
            except UnreachedError:
                continue
            finally:
                self._router.done(placement.replica)
        raise UnavailableError(_NONE_UP)

    async def _relay_from(self, link: Link, request: Forwarded, reply: "_Reply") -> None:
        try:
            async with aclosing(link.exchange(request)) as messages:
                async for message in messages:
                    await reply.send(message)
        except UnavailableError as error:
            await reply.fail(STOPPING if self._stopping else str(error))
        except asyncio.CancelledError:
            if not self._stopping:
                raise  # the client has hung up
            await reply.fail(STOPPING)

    async def _answer(self, request: Request) -> Response:
        """The response to a request that belongs to no conversation."""
        path = request.scope["path"]
        up = sorted(self._router.up)
        if path == "/":
            return await dashboard_page(request)
        if path == "/health":
            return self._health(up)
        forwarded = Forwarded(method=request.method, path=path, tenant=request.scope["tenant"])
        if path in _MERGED_PATHS:
            return await self._fetch_from_all(up, forwarded, _MERGED_PATHS[path])
        return await self._fetch_from_any(up, forwarded)

    def _health(self, up: list[int]) -> Response:
        counts = {"replicas": len(self._links), "up": up}
        if up:
            return JSONResponse({"status": "ok", **counts})
        return JSONResponse({"status": "failed", **counts}, status_code=503)

    async def _fetch_from_any(self, up: list[int], request: Forwarded) -> Response:
        for number in up:
            response = await self._links[number].fetch(request)
            if response:
                return response
        raise UnavailableError(_NONE_UP)

    async def _fetch_from_all(self, up: list[int], request: Forwarded, merge: _Merge) -> Response:
        results = await asyncio.gather(*(self._links[number].fetch(request) for number in up))
        responses = {number: result for number, result in zip(up, results, strict=True) if result}
        if not responses:
            raise UnavailableError(_NONE_UP)
        first, *_ = responses.values()
        if first.status_code != 200:
            return first
        return merge({number: bytes(response.body) for number, response in responses.items()})


class _Reply:
    """What a client has been sent so far, which decides how it can be told of a failure."""

    def __init__(self, send: Send, writer: Writer) -> None:
        self._send = send
        self._writer = writer
        self._has_begun = False
        self._has_ended = False

    async def send(self, message: Message) -> None:
        self._has_begun = True
        self._has_ended = "body" in message and not message.get("more_body")
        await self._send(message)

    async def fail(self, cause: str) -> None:
        """Raise the error while a status can still be sent. After that, end the stream with it."""
        error = UnavailableError(cause)
        if not self._has_begun:
            raise error
        if not self._has_ended:
            frames = "".join(self._writer.failure(error))
            await self._send({"type": "http.response.body", "body": frames.encode()})
