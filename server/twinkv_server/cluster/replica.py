"""One replica: the same application as on one machine, reached through Ray in place of a port."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, NamedTuple

import ray
from ray import serve
from starlette.types import Message

from ..paths import cache_dir
from ..runtime.backends import select_backend
from ..runtime.startup import open_service
from ..settings import Settings
from ..web.app import create_app


class Forwarded(NamedTuple):
    method: str
    path: str
    tenant: str
    body: bytes = b""
    moved: str | None = None


class Replica:
    def __init__(self, settings: Settings, number: int) -> None:
        if ray.util.get_node_ip_address() == "127.0.0.1":  # type: ignore[no-untyped-call]
            _keep_serve_on_loopback()
        handler = logging.StreamHandler(sys.__stderr__)  # which Ray forwards, and Serve replaces
        handler.setFormatter(logging.Formatter(f"replica {number}: %(message)s"))
        log = logging.getLogger("twinkv")
        log.handlers, log.propagate = [handler], False
        log.setLevel(logging.INFO)
        self._service = open_service(
            settings, select_backend(settings.backend, cache_dir()), number
        )
        self._app = create_app(self._service)

    def is_healthy(self) -> bool:
        return self._service.worker.healthy

    def check_health(self) -> None:
        """Serve replaces a replica for which this raises."""
        if not self.is_healthy():
            raise RuntimeError("the engine did not recover")

    async def exchange(self, request: Forwarded) -> AsyncIterator[list[Message]]:
        """ASGI's messages, as many at a time as are ready. An empty list says that it arrived."""
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        outgoing: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": request.body})
        scope = {"type": "http", "headers": [], "query_string": b"", **request._asdict()}
        task = asyncio.ensure_future(self._app(scope, incoming.get, outgoing.put))
        task.add_done_callback(lambda _: outgoing.put_nowait({}))
        try:
            yield []
            while True:
                ready = [await outgoing.get()]
                ready += [outgoing.get_nowait() for _ in range(outgoing.qsize())]
                yield list(filter(None, ready))
                if not ready[-1]:
                    return
        finally:
            task.cancel()

    def __del__(self) -> None:
        """Serve calls this when it has drained the replica."""
        if hasattr(self, "_service"):
            self._service.stop()


def _keep_serve_on_loopback() -> None:
    """Serve opens a port on every interface for each replica, and has no setting for that."""
    module: Any = sys.modules["ray.serve._private.replica"]
    if listen := getattr(module, "add_port_to_grpc_server", None):
        module.add_port_to_grpc_server = lambda server, _: listen(server, "127.0.0.1:0")


def deployments(settings: Settings, gpus: int) -> list[Any]:
    """One deployment for each, so that a replica keeps its number when Serve replaces it."""
    own = replace(settings, api_key=())  # only the gateway sees keys
    return [
        serve.deployment(
            Replica,
            name=f"replica-{number}",
            ray_actor_options={"num_cpus": 0, "num_gpus": gpus},
            max_ongoing_requests=settings.parallel + settings.max_queue + 64,  # ours is the limit
            max_constructor_retry_count=2,
            health_check_period_s=2,
            graceful_shutdown_wait_loop_s=0.2,
            graceful_shutdown_timeout_s=60,
            logging_config={"enable_access_log": False},
        ).bind(own, number)
        for number in range(settings.replicas or 1)
    ]
