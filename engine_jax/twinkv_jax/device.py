"""The device that JAX will use, and its process-wide settings."""

import os
from pathlib import Path

import jax

from twinkv_common.model.sizing import Device


def find_device(host_free_bytes: int) -> Device:
    # JAX's default of 75% would leave a 27B model little cache on an 80 GB card.
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.9")
    # On a CPU, a thread that dispatches ahead only takes a core from the step.
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # type: ignore[no-untyped-call]
    device = jax.devices()[0]
    if device.platform == "cpu":
        return Device("cpu", "the CPU", host_free_bytes, jax.device_count())
    memory = device.memory_stats()
    free = memory["bytes_limit"] - memory["bytes_in_use"]
    return Device("cuda", device.device_kind, free, jax.device_count())


def keep_compiled_programs(folder: Path) -> None:
    jax.config.update("jax_compilation_cache_dir", str(folder))  # type: ignore[no-untyped-call]
    # By default, programs that took under a second are compiled again at every start.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # type: ignore[no-untyped-call]


def peak_bytes() -> int:
    return int(jax.devices()[0].memory_stats()["peak_bytes_in_use"])
