"""Builds `native.cc` for this very CPU, once, and calls it from compiled programs."""

import ctypes
import logging
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import threading
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..cache import KvPool
from ..packed import Matrix, Packed

log = logging.getLogger("twinkv")

_SOURCE = Path(__file__).with_name("native.cc")
_HUGE_PAGE, _MADV_COLLAPSE = 2 << 20, 25
_MOST_THREADS = 16  # memory bandwidth runs out before that


@cache
def load() -> bool:
    """Whether the kernels can be called. The library is kept beside JAX's compiled programs."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(jax.config.values["jax_compilation_cache_dir"] or scratch)
            library = ctypes.CDLL(str(_build(folder)))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or str(error)
        log.warning(
            "the CPU kernels did not build (%s), so JAX will be several times slower:"
            " install GCC 12 or Clang 14, or later, and name it in CXX",
            " ".join(cause.split())[:200],
        )
        return False
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    library.start_threads(min(cores or 1, _MOST_THREADS))
    for name in ("twinkv_matmul", "twinkv_attention", "twinkv_delta_rule"):
        handler = jax.ffi.pycapsule(getattr(library, name))  # type: ignore[no-untyped-call]
        jax.ffi.register_ffi_target(name, handler, platform="cpu")
    return True


def _build(folder: Path) -> Path:
    tuning = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++17", tuning, "-O3"]
    # The macros name the CPU's instructions, so that machines can share the folder.
    macros = _run([*compiler, "-dM", "-E", "-xc++", os.devnull])
    key = repr([sorted(macros.splitlines()), jax.__version__, _SOURCE.read_text()])
    path = folder / f"kernels-{blake2b(key.encode(), digest_size=12).hexdigest()}.so"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, path.name)
            options = ["-ffp-contract=fast", "-shared", "-fPIC", "-pthread", "-w"]
            _run([*compiler, *options, "-I", jax.ffi.include_dir(), str(_SOURCE), "-o", str(built)])
            built.replace(path)
    return path


def _run(command: list[str]) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def use_huge_pages(arrays: Any) -> None:
    """Ask Linux to, where it can. A decode step reads a tenth faster with fewer page walks."""
    spans = [(array.unsafe_buffer_pointer(), array.nbytes) for array in jax.tree.leaves(arrays)]

    def collapse() -> None:
        madvise = ctypes.CDLL(None).madvise
        madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
        for start, size in spans:
            for page in range(start - start % _HUGE_PAGE, start + size, _HUGE_PAGE):
                madvise(page, _HUGE_PAGE, _MADV_COLLAPSE)

    if sys.platform == "linux":
        threading.Thread(target=collapse, daemon=True).start()


def can_multiply(weight: Matrix) -> bool:
    """The kernel unpacks 256 bits at a time, which must not straddle rows or groups."""
    if isinstance(weight, Packed):
        return weight.words.shape[-1] // weight.scales.shape[-1] in (8, 16, 32)
    return weight.shape[-1] * weight.dtype.itemsize % 32 == 0


def matmul(x: Array, weight: Matrix) -> Array:
    parts = jax.tree.leaves(weight)
    result = jax.ShapeDtypeStruct((len(x), len(parts[0])), jnp.float32)  # type: ignore[no-untyped-call]
    return jax.ffi.ffi_call("twinkv_matmul", result)(x, *(parts * 3)[:3])


def paged_attention(
    queries: Array, pool: KvPool, table: Array, starts: Array, lengths: Array
) -> Array:
    return jax.ffi.ffi_call("twinkv_attention", queries)(queries, *pool, table, starts, lengths)


def delta_rule(inputs: tuple[Array, ...], states: Array, lanes: Array) -> tuple[Array, Array]:
    call = jax.ffi.ffi_call("twinkv_delta_rule", [inputs[2], states], input_output_aliases={5: 1})
    outputs, states = call(*inputs, states, lanes)
    return outputs, states
