"""The servers under test: twinkv with some flags, a peer, or whatever answers at a URL."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from twinkv_common.errors import StartupError

from ...model_files import ModelFiles
from ..child import SERVE, Child
from ..client import Remote, ReplyError

LANES = 8
_BARE = {
    "jax": "import jax.numpy as xp; float(xp.ones(8).sum())",
    "mlx": "import mlx_lm, mlx.core as xp; float(xp.ones(8).sum())",
}


@dataclass
class Contestant:
    name: str
    remote: Remote | None = None
    child: Child | None = None
    absent: str = ""  # why it is not run
    once: dict[str, float] = field(default_factory=dict)  # the figures that have no rounds
    programs: Path | None = None  # JAX's compile cache, which gains a file at each compile
    programs_when_ready: int = 0

    @property
    def facts(self) -> dict[str, Any]:
        return self.remote.facts if self.remote else {}

    def start(self, figure: str, command: list[str], env: dict[str, str] | None = None) -> None:
        began = time.perf_counter()
        self.child = Child(command, env)
        if self.programs and not self.programs_when_ready:
            self.programs_when_ready = len(list(self.programs.glob("*")))
        # mlx-lm lists every model that is on the disk, and has this name for the one it serves.
        self.remote = (
            Remote(self.child.url, "default_model", 0)
            if "mlx_lm" in command
            else Remote.at(self.child.url, any_server=True)
        )
        list(self.remote.chat({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}))
        self.once[figure] = time.perf_counter() - began

    def stop(self) -> None:
        if not (child := self.child):
            return
        self.child, facts = None, self.facts
        on_gpu = facts.get("device_kind", "cpu") != "cpu"
        try:
            peak = Remote.at(child.url).facts["peak_bytes"] if on_gpu else child.stop()
        finally:
            child.stop()
        peak = self.once["peak memory"] = max(peak / 2**20, self.once.get("peak memory", 0))
        if facts:
            bare = 0 if on_gpu else _bare_bytes(facts["backend"])
            self.once["weights"] = facts["weight_bytes"] / 2**20
            budget = facts["weight_bytes"] + facts["cache_bytes"]
            self.once["peak over budget"] = (peak * 2**20 - bare) / budget
        if self.programs and self.programs_when_ready:
            compiled = len(list(self.programs.glob("*"))) - self.programs_when_ready
            self.once["compiles in requests"] = compiled


def enter(
    flags: Namespace, files: ModelFiles | None, ctx: int, stack: ExitStack
) -> list[Contestant]:
    """Start them one by one. Only a peer may fail to start."""
    entered = [Contestant(url, Remote.at(url, flags.api_key, any_server=True)) for url in flags.url]
    for number, options in enumerate(flags.twinkv):
        assert files
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="twinkv-bench-")))
        ours = Contestant(f"twinkv {options}".strip(), programs=folder / "jax")
        entered.insert(number, ours)
        stack.callback(ours.stop)
        command = [*SERVE, files.source, "--dtype", "bfloat16", "--speculate", "off"]
        command += ["--ctx", str(min(ctx, files.spec.max_positions))]
        command += ["--parallel", str(LANES), *shlex.split(options)]
        for figure in ("first start", "second start"):
            print(f"{ours.name}: {figure}", file=sys.stderr)
            ours.stop()
            try:
                ours.start(figure, command, {"TWINKV_CACHE_DIR": str(folder)})
            except ReplyError as error:
                raise StartupError(f"{ours.name} refused its first request: {error}") from error
    for name in flags.peer:
        assert files
        entered.append(peer := Contestant(name))
        stack.callback(peer.stop)
        try:
            peer.start("first start", _peer_command(name, files, flags.gguf, ctx))
        except (StartupError, ReplyError, OSError) as error:
            peer.stop()
            entered[-1] = Contestant(name, absent=str(error))
    names = [one.name for one in entered]
    for number, one in enumerate(entered):
        one.name += f" ({number + 1})" * (names.count(one.name) > 1)
    return entered


def _peer_command(name: str, files: ModelFiles, gguf: Path | None, ctx: int) -> list[str]:
    if name == "mlx-lm":
        if not find_spec("mlx_lm"):
            raise StartupError("mlx-lm is not installed")
        return [sys.executable, "-m", "mlx_lm", "server", "--model", str(files.folder)]
    if not (program := shutil.which("llama-server")):
        raise StartupError("llama-server is not on PATH")
    if not gguf or not gguf.is_file():
        raise StartupError("it needs the same weights as a file, with --gguf")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else -1
    sizes = ["--ctx-size", ctx, "--parallel", LANES, "--threads", cores]
    return [program, "--model", str(gguf), "--kv-unified", *map(str, sizes)]


def _bare_bytes(backend: str) -> int:
    script = f"{_BARE[backend]}; import psutil; print(psutil.Process().memory_info().rss)"
    return int(subprocess.check_output([sys.executable, "-c", script]))
