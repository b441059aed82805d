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
    _configure("jax_cpu_enable_async_dispatch", False)
    device = jax.devices()[0]
    if device.platform == "cpu":
        return Device(
            kind="cpu", name="the CPU", free_bytes=host_free_bytes, count=jax.device_count()
        )
    memory = device.memory_stats()
    return Device(
        kind="cuda",
        name=device.device_kind,
        free_bytes=memory["bytes_limit"] - memory["bytes_in_use"],
        count=jax.device_count(),
        asynchronous=True,
    )


def keep_compiled_programs(folder: Path) -> None:
    _configure("jax_compilation_cache_dir", str(folder))
    # By default, programs that took under a second are compiled again at every start.
    _configure("jax_persistent_cache_min_compile_time_secs", 0)


def peak_bytes() -> int:
    return int(jax.devices()[0].memory_stats()["peak_bytes_in_use"])


def _configure(option: str, value: object) -> None:
    jax.config.update(option, value)  # type: ignore[no-untyped-call]
