"""Tensor parallelism over `mlx.distributed`. Rank 0 leads: the others repeat its every call."""

import io
import json
import logging
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np

from twinkv_common.engine import CacheFullError
from twinkv_common.errors import StartupError
from twinkv_common.model.sizing import Limits
from twinkv_common.model.spec import ModelSpec

from .engine import MlxEngine

log = logging.getLogger("twinkv")

_LONGEST_CALL_SECONDS = 600


def is_follower() -> bool:
    """Under `mlx.launch`, every machine runs the same command."""
    return os.environ.get("MLX_RANK", "0") != "0"


class _Watch:
    """MLX waits for a lost rank for ever, and cannot be interrupted. So the process ends."""

    deadline: float | None = None
    local_ranks: ClassVar[list["subprocess.Popen[bytes]"]] = []

    @classmethod
    def run(cls) -> None:
        while not (ended := [n for n, p in enumerate(cls.local_ranks, 1) if p.poll() is not None]):
            if (deadline := cls.deadline) and time.monotonic() > deadline:
                break
            time.sleep(0.2)
        log.error(
            "%s, so the server stops", f"rank {ended[0]} has ended" if ended else "a rank is silent"
        )
        os._exit(1)


class Leader:
    """An `Engine`."""

    def __init__(self, files: list[Path], spec: ModelSpec, limits: Limits) -> None:
        if (size := _join(limits.tp_size).size()) != limits.tp_size:
            raise StartupError(f"{size} ranks were launched: use --tensor-parallel {size}")
        _broadcast(("load", (list(map(str, files)), spec, limits)))
        self._engine, self._in_step = MlxEngine(files, spec, limits), True

    def __getattr__(self, name: str) -> Any:
        own = getattr(self._engine, name)
        if name == "used_bytes" or not callable(own):
            return own

        def on_all(*arguments: Any) -> Any:
            # After a failure the others may be waiting in any collective, so there is no recovery.
            if not self._in_step:
                raise RuntimeError("a rank has failed")
            self._in_step, _Watch.deadline = False, time.monotonic() + _LONGEST_CALL_SECONDS
            try:
                _broadcast((name, arguments))
                result = own(*arguments)
            except CacheFullError:
                self._in_step = True
                raise
            finally:
                _Watch.deadline = None
            self._in_step = True
            return result

        return on_all


def follow(
    own_files: Callable[[], list[Path]] | None = None, wait: Callable[[], object] | None = None
) -> None:
    """Until the process is ended. Another machine has the weights at paths of its own."""
    mx.distributed.init(strict=True)
    files, engine = own_files and own_files(), None
    while True:
        if wait:
            wait()
        name, arguments = _broadcast(None)
        if name == "load":
            del engine
            engine = MlxEngine(files or list(map(Path, arguments[0])), *arguments[1:])
        else:
            with suppress(CacheFullError):  # as it was on every rank
                getattr(engine, name)(*arguments)


@cache
def _join(tp_size: int) -> mx.distributed.Group:
    threading.Thread(target=_Watch.run, daemon=True).start()
    if "MLX_RANK" in os.environ:
        return mx.distributed.init(strict=True)
    with ExitStack() as stack, tempfile.NamedTemporaryFile("w") as hosts:
        probes = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(tp_size)
        ]
        json.dump([[f"127.0.0.1:{probe.getsockname()[1]}"] for probe in probes], hosts)
        hosts.flush()
        stack.close()
        for rank in range(1, tp_size):
            env = os.environ | {"MLX_RANK": str(rank), "MLX_HOSTFILE": hosts.name}
            # In a session of its own, so that Ctrl-C lets the leader drain and save first.
            _Watch.local_ranks.append(
                subprocess.Popen(
                    [sys.executable, "-m", __name__],
                    stdin=subprocess.PIPE,
                    env=env,
                    start_new_session=True,
                )
            )
        os.environ.update(MLX_RANK="0", MLX_HOSTFILE=hosts.name)
        return mx.distributed.init(strict=True, backend="ring")


class _PlainData(pickle.Unpickler):
    """Builds the core's types and arrays, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        core = module.startswith("twinkv_common.") and name.isidentifier() and name[0].isupper()
        array = module.startswith("numpy") and name in (
            "dtype",
            "ndarray",
            "_frombuffer",
            "_reconstruct",
        )
        if not (core or array or (module, name) == ("builtins", "range")):
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return super().find_class(module, name)


def _broadcast(message: Any) -> Any:
    """The others add zeros to the leader's bytes. On the CPU, since Metal gives up on a wait."""

    for rank in _Watch.local_ranks:
        assert rank.stdin
        os.write(rank.stdin.fileno(), b".")

    def total(part: mx.array) -> mx.array:
        return mx.distributed.all_sum(part, stream=mx.cpu)

    with mx.stream(mx.cpu):
        data = np.frombuffer(b"" if message is None else pickle.dumps(message, 5), np.uint8)
        size = int(total(mx.array([len(data)], mx.int64)).item())  # type: ignore[arg-type]
        received = np.array(total(mx.array(data) if len(data) else mx.zeros(size, mx.uint8)))
    return message or _PlainData(io.BytesIO(received.tobytes())).load()


def _follow_locally() -> None:
    """MLX spins while it waits, so a byte on the leader's pipe announces each call."""
    calls = threading.Semaphore(0)

    def listen() -> None:
        while os.read(0, 1):
            calls.release()
        os._exit(0)  # the leader has ended, however that came

    threading.Thread(target=listen, daemon=True).start()
    follow(wait=calls.acquire)


if __name__ == "__main__":
    _follow_locally()
