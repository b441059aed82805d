"""`twinkv serve`: the quick checks first, then the weights, then HTTP."""

import logging
import os
import socket
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import uvicorn

from twinkv_common.engine import Engine
from twinkv_common.errors import StartupError
from twinkv_common.planner import Planner
from twinkv_common.sizing import show_bytes, size_for, speculates

from .app import create_app
from .backends import Backend, select_backend
from .model import Model
from .model_files import SMALL_MODEL, ModelFiles, tensor_names
from .service import Service
from .worker import Worker

log = logging.getLogger("twinkv")

_GPU_MODEL = "Qwen/Qwen3.5-2B"


def serve(flags: Namespace) -> None:
    began = time.monotonic()
    with _listen(flags.host, flags.port) as listener:
        service = open_service(flags, select_backend(flags.backend, cache_dir()))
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


@contextmanager
def in_background(service: Service) -> Iterator[str]:
    """Serve on a free loopback port, from a thread, and give the URL."""
    server = uvicorn.Server(uvicorn.Config(create_app(service), log_level="warning"))
    with _listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            service.worker.stop()
            server.should_exit = True
            thread.join()


def find_model(flags: Namespace, backend: Backend) -> ModelFiles:
    files = ModelFiles.find(
        flags.model or (SMALL_MODEL if backend.device.kind == "cpu" else _GPU_MODEL)
    )
    return replace(files, spec=files.spec.quantized(flags.quantize and int(flags.quantize)))


def choose_drafts(flags: Namespace, files: ModelFiles) -> tuple[list[Path], bool]:
    """The weight files, and whether drafts come from an MTP head in them."""
    weights = [*files.weights(), *filter(None, [flags.mtp_head])]
    searched = weights[-1:] if flags.mtp_head else weights
    found = any(name.endswith("mtp.fc.weight") for path in searched for name in tensor_names(path))
    found &= files.spec.delta is not None
    if not found and (flags.speculate == "mtp" or flags.mtp_head):
        raise StartupError(
            f"{flags.mtp_head or files.name} has no Qwen3.5 MTP head (MLX conversions drop it): use"
            " --speculate ngram, or give a file with the original's mtp.* tensors as --mtp-head"
        )
    drafts = speculates(flags.speculate, flags.deterministic)
    return weights, found and drafts and flags.speculate != "ngram"


def open_service(flags: Namespace, backend: Backend) -> Service:
    files, slides = find_model(flags, backend), flags.context_shift == "slide"
    dtype = None if flags.dtype == "auto" else flags.dtype
    sizes = backend.device, flags.parallel, dtype, flags.ctx, flags.cache_memory
    modes = flags.speculate, flags.deterministic, slides
    size_for(files.spec, *sizes, *modes)  # before the weights download
    model = Model.load(files, flags.chat_template)
    weights, mtp = choose_drafts(flags, files)
    spec = replace(files.as_stored(weights), mtp=mtp)
    model, limits = replace(model, spec=spec), size_for(spec, *sizes, *modes)
    planner = Planner(limits, flags.history, flags.transient_tag, flags.context_shift)
    log.info(
        "backend %s on %s, serving %s in %s",
        backend.name,
        backend.device.name,
        model.name,
        limits.dtype + (f", {spec.quantization.usual.bits}-bit" if spec.quantization else ""),
    )
    log.info(
        "context %d tokens, cache %s, parallel %d, history %s",
        limits.ctx,
        show_bytes(limits.cache_bytes),
        limits.lanes,
        planner.history,
    )
    drafts = "off" if not limits.draft else "mtp" if mtp else "ngram"
    log.info(
        "context shift %s, speculation %s%s",
        flags.context_shift,
        drafts,
        ", deterministic" * limits.deterministic,
    )
    if flags.context_shift == "rebuild" and not planner.prepares_cuts and not limits.deterministic:
        log.warning("the cache holds under two contexts, so no cut is prepared while idle")
    if slides and not planner.prepares_cuts:
        log.warning("the cache holds under two contexts, so a slide may have to recompute")
    if flags.mtp_head and not mtp:
        log.warning("--mtp-head is not used under these flags")
    if not model.template:
        log.warning("this model has no chat template: chat needs --chat-template")

    def make_engine() -> Engine:
        engine = backend.load(weights, spec, limits)
        log.info("weights loaded; compiling")
        engine.warm_up()
        return engine

    thinking = {"on": True, "off": False}.get(flags.thinking)
    return Service(model, limits, backend, planner, Worker(make_engine, limits), thinking)


def cache_dir() -> Path:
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
