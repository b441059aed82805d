"""Picks an engine. No other module of the server imports one."""

import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil

from twinkv_common.engine import Engine
from twinkv_common.errors import StartupError
from twinkv_common.model.sizing import Device, Limits
from twinkv_common.model.spec import ModelSpec

from .resident import peak_resident_bytes

log = logging.getLogger("twinkv")


@dataclass(frozen=True)
class Backend:
    name: str
    device: Device
    load: Callable[[list[Path], ModelSpec, Limits], Engine]
    device_peak: Callable[[], int] | None = None
    measure: Callable[[Path, ModelSpec], ModelSpec] | None = None  # a generic model, if it can
    follow: Callable[[Callable[[], list[Path]]], None] | None = None  # if another process leads

    def peak_bytes(self) -> int:
        if self.device_peak and self.device.kind != "cpu":
            return self.device_peak()
        return peak_resident_bytes(os.getpid())


def select_backend(name: str, cache_dir: Path) -> Backend:
    if name == "auto":
        # Only a Mac has Metal, so elsewhere MLX is not even imported.
        on_metal = sys.platform == "darwin" and find_spec("mlx") and _mlx().device.kind == "metal"
        name = "mlx" if on_metal else "jax"
    try:
        return _mlx() if name == "mlx" else _jax(cache_dir)
    except ImportError as error:
        raise StartupError(
            f"the {name} engine is missing ({error}): add the [{name}] extra, in twinkv's folder,"
            f" with {sys.executable} -m pip install '.[{name}]'"
        ) from error
    except (RuntimeError, AssertionError) as error:  # JAX raises both
        cause = str(error).partition("\n")[0] or "no platform"
        raise StartupError(
            f"the {name} engine has no device ({cause}): check the driver and JAX_PLATFORMS"
        ) from error


def _mlx() -> Backend:
    from twinkv_mlx.device import find_device, peak_bytes
    from twinkv_mlx.engine import MlxEngine
    from twinkv_mlx.generic import GenericEngine, measure
    from twinkv_mlx.ranks import Leader, follow, is_follower

    def load(files: list[Path], spec: ModelSpec, limits: Limits) -> Engine:
        kind = GenericEngine if spec.generic else Leader if limits.tp_size > 1 else MlxEngine
        return kind(files, spec, limits)

    return Backend(
        "mlx",
        find_device(psutil.virtual_memory().available),
        load,
        peak_bytes,
        measure,
        follow if is_follower() else None,
    )


def _jax(cache_dir: Path) -> Backend:
    from twinkv_jax.device import find_device, keep_compiled_programs, peak_bytes
    from twinkv_jax.engine import JaxEngine

    try:
        # Compiled programs are code, so nobody else may write here.
        cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        (cache_dir / "jax").mkdir(mode=0o700, exist_ok=True)
        keep_compiled_programs(cache_dir / "jax")
    except OSError as error:
        log.warning(
            "every start will compile (%s): set TWINKV_CACHE_DIR to a writable folder", error
        )
    return Backend("jax", find_device(psutil.virtual_memory().available), JaxEngine, peak_bytes)
