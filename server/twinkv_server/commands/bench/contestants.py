"""The servers under test: twinkv with some flags, a peer, or whatever answers at a URL."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from twinkv_common.errors import StartupError

from ...model_files import ModelFiles
from ..child import SERVE, Child
from ..client import Remote, ReplyError
from .options import BenchOptions

_LANES = 8
_MIB = 2**20
_BARE_FRAMEWORKS = {
    "jax": "import jax.numpy as xp; float(xp.ones(8).sum())",
    "mlx": "import mlx_lm, mlx.core as xp; float(xp.ones(8).sum())",
}


@dataclass
class Contestant:
    """One column of the table, and the server behind it. The main thread uses it."""

    name: str
    remote: Remote | None = None
    child: Child | None = None  # while a server that was started here runs
    why_absent: str = ""
    once: dict[str, float] = field(default_factory=dict)  # the figures that have no rounds
    compile_cache: Path | None = None  # JAX's, which gains a file at each compile
    _compiles_when_ready: int = 0
    _peak_bytes: int = 0  # over all its starts

    @property
    def facts(self) -> dict[str, Any]:
        return self.remote.facts if self.remote else {}

    @property
    def is_on_this_cpu(self) -> bool:
        return self.child is not None and self.facts.get("device_kind", "cpu") == "cpu"

    def start(self, title: str, command: list[str], env: dict[str, str] | None = None) -> None:
        """Start the server, and keep the time to its first token under `title`."""
        began = time.perf_counter()
        self.child = Child(command, env)
        if not self._compiles_when_ready:
            self._compiles_when_ready = self._count_compiles()
        if "mlx_lm" in command:
            # mlx-lm lists every model on the disk, and has this name for the one that it serves.
            self.remote = Remote(self.child.url, model="default_model", ctx=0)
        else:
            self.remote = Remote.at(self.child.url, any_server=True)
        list(self.remote.chat({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}))
        self.once[title] = time.perf_counter() - began

    def record_peak(self) -> None:
        assert self.child
        if self.is_on_this_cpu:
            peak = self.child.peak_resident_bytes()
        else:
            peak = Remote.at(self.child.url).facts["peak_bytes"]
        self._peak_bytes = max(self._peak_bytes, peak)

    def stop(self) -> None:
        if self.child:
            self.child.stop()
            self.child = None

    def finish(self) -> None:
        """After the last round, stop a server that was started here, and add its last figures."""
        if not self.child:
            return
        was_on_cpu = self.is_on_this_cpu
        self.record_peak()
        self.stop()
        self.once["peak memory"] = self._peak_bytes / _MIB
        if self.facts:
            used = self._peak_bytes
            if was_on_cpu:
                used -= _bare_framework_bytes(self.facts["backend"])
            budget = self.facts["weight_bytes"] + self.facts["cache_bytes"]
            self.once["weights"] = self.facts["weight_bytes"] / _MIB
            self.once["peak over budget"] = used / budget
        if self._compiles_when_ready:
            self.once["compiles in requests"] = self._count_compiles() - self._compiles_when_ready

    def _count_compiles(self) -> int:
        if not self.compile_cache:
            return 0
        return len(list(self.compile_cache.glob("*")))


def start_contestants(
    options: BenchOptions, files: ModelFiles | None, ctx: int, stack: ExitStack
) -> list[Contestant]:
    """Start them one by one, and have `stack` stop them. Only a peer may fail to start."""
    # These are asked first, so that a wrong URL fails before anything slow.
    at_urls = [
        Contestant(url, Remote.at(url, options.api_key, any_server=True)) for url in options.url
    ]
    ours = []
    peers = []
    if files:
        ours = [_start_twinkv(flags, files, ctx, stack) for flags in options.twinkv]
        peers = [_start_peer(name, files, options.gguf, ctx, stack) for name in options.peer]
    contestants = [*ours, *at_urls, *peers]
    _number_namesakes(contestants)
    return contestants


def _start_twinkv(flags: str, files: ModelFiles, ctx: int, stack: ExitStack) -> Contestant:
    """It starts twice, first with an empty cache folder."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="twinkv-bench-")))
    contestant = Contestant(f"twinkv {flags}".strip(), compile_cache=folder / "jax")
    stack.callback(contestant.stop)
    command = [*SERVE, files.source, "--dtype", "bfloat16", "--speculate", "off"]
    command += ["--ctx", str(min(ctx, files.spec.max_positions)), "--parallel", str(_LANES)]
    command += shlex.split(flags)

    def start(title: str) -> None:
        print(f"{contestant.name}: {title}", file=sys.stderr)
        try:
            contestant.start(title, command, env={"TWINKV_CACHE_DIR": str(folder)})
        except ReplyError as error:
            raise StartupError(f"{contestant.name} refused its first request: {error}") from error

    start("first start")
    contestant.record_peak()
    contestant.stop()
    start("second start")
    return contestant


def _start_peer(
    name: str, files: ModelFiles, gguf: Path | None, ctx: int, stack: ExitStack
) -> Contestant:
    peer = Contestant(name)
    stack.callback(peer.stop)
    try:
        if name == "mlx-lm":
            peer.start("first start", _mlx_lm_command(files))
        else:
            peer.start("first start", _llama_cpp_command(gguf, ctx))
    except (StartupError, ReplyError, OSError) as error:
        peer.stop()
        return Contestant(name, why_absent=str(error))
    return peer


def _mlx_lm_command(files: ModelFiles) -> list[str]:
    if not find_spec("mlx_lm"):
        raise StartupError("mlx-lm is not installed")
    return [sys.executable, "-m", "mlx_lm", "server", "--model", str(files.folder)]


def _llama_cpp_command(gguf: Path | None, ctx: int) -> list[str]:
    program = shutil.which("llama-server")
    if not program:
        raise StartupError("llama-server is not on PATH")
    if not gguf or not gguf.is_file():
        raise StartupError("it needs the same weights as a file, with --gguf")
    threads = -1  # which leaves the choice to llama.cpp
    if hasattr(os, "sched_getaffinity"):
        threads = len(os.sched_getaffinity(0))
    command = [program, "--model", str(gguf), "--kv-unified", "--ctx-size", str(ctx)]
    return [*command, "--parallel", str(_LANES), "--threads", str(threads)]


def _number_namesakes(contestants: list[Contestant]) -> None:
    """A name is a column's key, so those that share one get their position added."""
    counts = Counter(contestant.name for contestant in contestants)
    for position, contestant in enumerate(contestants, start=1):
        if counts[contestant.name] > 1:
            contestant.name += f" ({position})"


def _bare_framework_bytes(backend: str) -> int:
    """What is resident in a process that has only loaded the array library."""
    report = "import psutil; print(psutil.Process().memory_info().rss)"
    script = f"{_BARE_FRAMEWORKS[backend]}; {report}"
    return int(subprocess.check_output([sys.executable, "-c", script]))
