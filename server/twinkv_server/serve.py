"""`twinkv serve`: HTTP in front of a service."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from twinkv_common.errors import StartupError

from .app import create_app
from .backends import select_backend
from .guard import Access, guarded, is_loopback
from .paths import cache_dir
from .service import Service
from .startup import open_service

log = logging.getLogger("twinkv")

_DRAIN_SECONDS = 20  # which leaves time to save within the 30 that Kubernetes allows


def serve(flags: Namespace) -> None:
    began = time.monotonic()
    with _listen(flags.host, flags.port) as listener:
        access = access_for(flags, is_loopback(listener.getsockname()[0]))
        service = open_service(flags, select_backend(flags.backend, cache_dir()))
        try:
            _run(guarded(create_app(service), access), listener, began)
        finally:
            service.stop()
    log.info("stopped")


def access_for(flags: Namespace, loopback: bool) -> Access:
    if not (loopback or flags.api_key or flags.allow_anonymous):
        raise StartupError(
            f"--host {flags.host} is open to other machines: add --api-key, or --allow-anonymous"
        )
    hosts = [name.lower() for name in (flags.host, *flags.allow_host)]
    return Access(
        flags.api_key, flags.allow_origin, hosts if loopback or flags.allow_host else None
    )


def _run(app: ASGIApp, listener: socket.socket, began: float) -> None:
    # After each call to the device, its thread waits this long for one that is parsing.
    sys.setswitchinterval(0.001)
    server = uvicorn.Server(
        uvicorn.Config(
            app,
            log_level="warning",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
    )
    # Uvicorn raises the signal again once it has drained, which would end us before the save.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if ":" in host else host
    log.info("ready at http://%s:%d after %.1f s", address, port, time.monotonic() - began)
    server.run([listener])
    signal.signal(signal.SIGINT, signal.default_int_handler)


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
