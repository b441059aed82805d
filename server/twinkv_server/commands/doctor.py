"""`twinkv doctor`: what this machine can run, and what to install."""

import logging
import os
import platform
import shutil
import sys
from importlib.metadata import version

import psutil

from twinkv_common.errors import StartupError
from twinkv_common.model.sizing import show_bytes, size_for

from ..disk import quota
from ..paths import cache_dir
from ..runtime.backends import Backend, select_backend
from ..runtime.startup import find_model
from ..settings import Settings
from .terminal import printable


def doctor(settings: Settings) -> None:
    logging.getLogger("twinkv").setLevel(logging.WARNING)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # a server may be running
    memory = psutil.virtual_memory()
    _line("twinkv", f"{version('twinkv')}, Python {platform.python_version()}")
    _line("system", f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores")
    _line("memory", f"{show_bytes(memory.available)} free of {show_bytes(memory.total)}")
    usable = [
        _engine(name, settings) for name in ("jax", "mlx") if settings.backend in ("auto", name)
    ]
    root = cache_dir()
    nearest = next(path for path in (root, *root.absolute().parents) if path.exists())
    saved = sum(entry.size for entry in quota.scan(quota.states_folder(root)))
    free = show_bytes(shutil.disk_usage(nearest).free)
    _line("cache", f"{root} holds {show_bytes(saved)} of states; its disk has {free} free")
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        _line("", "it cannot be written: set TWINKV_CACHE_DIR")
    sys.exit(0 if any(usable) else 1)


def _engine(name: str, settings: Settings) -> bool:
    try:
        backend = select_backend(name, cache_dir())
    except StartupError as error:
        _line(name, str(error))
        return False
    device = backend.device
    _line(name, f"{version(name)} on {device.name}, {show_bytes(device.free_bytes)} to use")
    if name == "jax" and device.kind == "cpu":
        if shutil.which("nvidia-smi"):
            _line("", "there is an NVIDIA driver: for the GPU, pip install '.[cuda]'")
        if not os.environ.get("CXX") and not shutil.which("c++"):
            _line("", "install GCC or Clang, which makes the CPU several times faster")
    return _fits(backend, settings) if settings.model else True


def _fits(backend: Backend, settings: Settings) -> bool:
    try:
        spec, dtype = (
            find_model(settings, backend).spec,
            settings.dtype,
        )
        limits = size_for(
            spec,
            backend.device,
            settings.parallel,
            dtype,
            settings.ctx,
            settings.cache_memory,
            tp_size=settings.tensor_parallel,
        )
    except StartupError as error:
        _line("", f"{settings.model} cannot be served: {error}")
        return False
    _line(
        "",
        f"{settings.model} fits: {show_bytes(spec.weight_bytes(limits.itemsize))} of weights in"
        f" {limits.dtype}, {show_bytes(limits.cache_bytes)} of cache, a context of {limits.ctx}",
    )
    return True


def _line(label: str, text: str) -> None:
    print(f"{label:8}{printable(text)}")
