"""A 4k-token conversation from disk against computing it again: `python -m bench.restore`."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.support.models import SMOLLM2
from tests.support.serving import serving, user
from twinkv_server.commands.bench.trace import filler


def forget_pages(folder: str) -> None:
    """So that the disk itself is read, where the system allows."""
    for path in Path(folder).rglob("*.safetensors") if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM2)
    parser.add_argument("--backend", default="jax")
    parser.add_argument("--dtype", default="auto")
    flags, waits = parser.parse_args(), []
    shared = ["--backend", flags.backend, "--dtype", flags.dtype, "--ctx", 4608, "--parallel", 1]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TWINKV_CACHE_DIR"] = folder
        for name in ("computed", "restored", "restored"):
            with serving(
                flags.model, *shared, "--cache-memory", "1GiB", "--disk-cache", "20GiB"
            ) as server:
                prompt = user(filler(4096, 0, server.service.model.tokenizer.count))
                began = time.perf_counter()
                report = server.chat(prompt, max_tokens=1).twinkv
                waits.append(time.perf_counter() - began)
            forget_pages(folder)
            print(
                f"{name}: {report['restored']} tokens from disk, {report['prefilled']} computed,"
                f" first token {waits[-1]:.2f} s; {waits[0] / waits[-1]:.1f} times as fast"
            )
    sys.exit(0 if waits[0] >= 10 * max(waits[1:]) else "the target was missed")


if __name__ == "__main__":
    main()
