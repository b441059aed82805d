"""`twinkv serve`: HTTP in front of a service."""

import logging
import os
import resource
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from twinkv_common.errors import StartupError

from ..cluster.launcher import cluster
from ..paths import cache_dir
from ..runtime.backends import select_backend
from ..runtime.service import Service
from ..runtime.startup import choose_drafts, find_model, open_service
from ..settings import Settings
from ..web.app import create_app
from ..web.guard import Access, access_for, guarded, is_loopback

log = logging.getLogger("twinkv")

_DRAIN_SECONDS = 20  # which leaves time to save within the 30 that Kubernetes allows


def serve(settings: Settings) -> None:
    began = time.monotonic()
    clustered = settings.replicas or settings.ray_address
    backend = None if clustered else select_backend(settings.backend, cache_dir())
    if backend and backend.follow:
        return backend.follow(lambda: choose_drafts(settings, find_model(settings, backend))[0])
    with _listen(settings.host, settings.port) as listener, ExitStack() as stack:
        access = access_for(settings, is_loopback(listener.getsockname()[0]))
        app: ASGIApp
        if backend:
            stack.callback((service := open_service(settings, backend)).stop)
            app, cut_off = create_app(service), service.stop
        else:
            app = gateway = stack.enter_context(cluster(settings))
            cut_off = gateway.abort_requests
        _run(guarded(app, access), listener, began, cut_off)
    log.info("stopped")


class _Draining(uvicorn.Server):
    """At the deadline, or at a second signal, the requests still running get their API's error."""

    cut_off: Callable[[], None]

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        wait, self.should_exit = 0 if self.should_exit else _DRAIN_SECONDS, True
        if wait:
            log.info("stopping: requests have %d s to finish; another Ctrl-C ends them now", wait)
        timer = threading.Timer(wait, self.cut_off)
        timer.daemon = True
        timer.start()


def _run(app: ASGIApp, listener: socket.socket, began: float, cut_off: Callable[[], None]) -> None:
    # After each call to the device, its thread waits this long for one that is parsing.
    sys.setswitchinterval(0.001)
    with suppress(ValueError, OSError):  # macOS allows a process 256 files and sockets at first
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 8192), hard))
    config = uvicorn.Config(
        app,
        log_level="warning",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_DRAIN_SECONDS + 2,
        lifespan="off",
    )
    server = _Draining(config)
    server.cut_off = cut_off
    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if ":" in host else host
    log.info("ready at http://%s:%d after %.1f s", address, port, time.monotonic() - began)
    server.run([listener])


@contextmanager
def in_background(service: Service, access: Access | None = None) -> Iterator[str]:
    """Serve on a free loopback port, from a thread, and give the URL."""
    app = guarded(create_app(service), access or Access())
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with _listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            service.stop()
            server.should_exit = True
            thread.join()


def _listen(host: str, port: int) -> socket.socket:
    """Taken before the model loads, so a busy port fails at once. Early clients wait."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise StartupError(
            f"cannot listen on {host} port {port} ({cause}): choose another --port or --host"
        ) from error
    # Connections inherit this. Without it, each small write of a stream can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
