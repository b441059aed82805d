"""Servers in processes of their own, over a cache folder that the test can inspect."""

from contextlib import contextmanager

from tests.support.serving import COMMAND, command


@contextmanager
def process(cache, model, backend, *flags):
    arguments = [*COMMAND, "serve", str(model), "--backend", backend, "--ctx", "512", *flags]
    with command(arguments, cache.parent / "log", env={"TWINKV_CACHE_DIR": str(cache)}) as server:
        yield server
