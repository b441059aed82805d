"""A server in a process of its own, for the commands that measure one."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from twinkv_common.errors import StartupError

from ..runtime.resident import peak_resident_bytes
from .client import is_healthy

SERVE = [sys.executable, "-m", "twinkv_server", "serve"]


class Child:
    def __init__(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        """Adds `--host` and `--port`, and returns when the server is healthy."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        # The user's own settings are for the server that they run, and would skew this one.
        kept = ("TWINKV_CACHE_DIR", "TWINKV_KERNELS")
        plain = {k: v for k, v in os.environ.items() if not k.startswith("TWINKV_") or k in kept}
        with tempfile.TemporaryFile() as log:
            self._process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(port)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=plain | dict(env or {}),
            )
            try:
                while not is_healthy(self.url):
                    if self._process.poll() is not None:
                        log.seek(0)
                        last = (log.read().decode(errors="replace").strip() or "?").splitlines()[-1]
                        raise StartupError(last.removeprefix("twinkv: "))
                    time.sleep(0.02)
            except BaseException:
                self.stop()
                raise

    def wait_until_idle(self) -> None:
        """Work that a server does between requests must not count against the next contestant."""
        with suppress(psutil.Error):
            process, deadline = psutil.Process(self._process.pid), time.monotonic() + 120
            while process.cpu_percent(0.2) > 30 and time.monotonic() < deadline:
                pass

    def stop(self) -> int:
        """Returns the most bytes that were ever resident."""
        if self._process.poll() is not None:
            return 0
        try:
            return peak_resident_bytes(self._process.pid)
        finally:
            self._process.kill()
            self._process.wait()
