"""`twinkv serve`: the quick checks first, then the weights, then HTTP."""

import logging
import os
import socket
import time
from argparse import Namespace
from pathlib import Path

import uvicorn

from twinkv_common.engine import Engine
from twinkv_common.errors import StartupError
from twinkv_common.planner import Planner
from twinkv_common.sizing import show_bytes, size_for

from .app import create_app
from .backends import Backend, select_backend
from .model import Model
from .model_files import ModelFiles
from .service import Service
from .worker import Worker

log = logging.getLogger("twinkv")

_CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GPU_MODEL = "Qwen/Qwen3.5-2B"


def serve(flags: Namespace) -> None:
    began = time.monotonic()
    with _listen(flags.host, flags.port) as listener:
        service = open_service(flags, select_backend(flags.backend, _cache_dir()))
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        log.info("ready at http://%s:%d after %.1f s", address, port, time.monotonic() - began)
        config = uvicorn.Config(
            create_app(service),
            log_level="warning",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=5,
        )
        try:
            uvicorn.Server(config).run([listener])
        finally:
            service.worker.stop()


def open_service(flags: Namespace, backend: Backend) -> Service:
    files = ModelFiles.find(
        flags.model or (_CPU_MODEL if backend.device.kind == "cpu" else _GPU_MODEL)
    )
    dtype = None if flags.dtype == "auto" else flags.dtype
    limits = size_for(
        files.spec, backend.device, flags.parallel, dtype, flags.ctx, flags.cache_memory
    )
    model = Model.load(files, flags.chat_template)
    weights = files.weights()
    log.info(
        "backend %s on %s, serving %s in %s",
        backend.name,
        backend.device.name,
        model.name,
        limits.dtype,
    )
    log.info(
        "context %d tokens, cache %s, parallel %d, history %s",
        limits.ctx,
        show_bytes(limits.cache_bytes),
        limits.lanes,
        flags.history,
    )
    if not model.template:
        log.warning("this model has no chat template: chat needs --chat-template")

    def make_engine() -> Engine:
        engine = backend.load(weights, files.spec, limits)
        log.info("weights loaded; compiling")
        engine.warm_up()
        return engine

    planner = Planner(limits.ctx, flags.history, flags.transient_tag)
    thinking = {"on": True, "off": False}.get(flags.thinking)
    return Service(model, limits, backend.name, planner, Worker(make_engine, limits), thinking)


def _cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "twinkv"
    return Path(os.environ.get("TWINKV_CACHE_DIR") or default).expanduser()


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
