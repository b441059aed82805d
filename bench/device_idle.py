"""How long the device waits for the host: `python -m bench.device_idle`.

The server, from HTTP to the scheduler, is the real one, and the clients are in another process.
The engine is the tests' fake, behind a modelled device that takes 5 ms for each decode step.
"""

import asyncio
import multiprocessing
import random
import sys
import tempfile
import time
from collections import deque
from collections.abc import Sequence, Set
from pathlib import Path
from typing import Any

import httpx

from tests.support.fake_engine import FakeEngine
from tests.support.models import stand_in_model
from tests.support.serving import serving
from twinkv_common.engine import Masks, Row, Sample
from twinkv_common.model.sizing import Device, Limits
from twinkv_common.model.spec import ModelSpec
from twinkv_server.runtime.backends import Backend

_STREAMS = 32
_CONTEXT = 100_000
_STEP_SECONDS = 0.005
_MEASURED_STEPS = 2000
_TARGET = 0.10
_WORDS = range(300, 30_000)  # ordinary tokens


class TimedEngine:
    """Works through its steps in order, and notes when each one with all streams began."""

    def __init__(self, limits: Limits) -> None:
        rng = random.Random(0)
        self._engine = FakeEngine(limits, lambda state, lane: rng.choice(_WORDS))
        self._ends: deque[float] = deque()  # of the steps that have not been read
        self._free_at = 0.0
        self.starts: list[float] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def launch(self, rows: Sequence[Row]) -> None:
        self._engine.launch(rows)
        start = max(time.perf_counter(), self._free_at)
        self._free_at = start
        if all(len(row.tokens) - row.drafted <= 1 for row in rows):  # a prefill is free here
            self._free_at += _STEP_SECONDS
            if len(rows) == _STREAMS:
                self.starts.append(start)
        self._ends.append(self._free_at)

    def sample(self, masks: Masks, dropped: Set[int]) -> None:
        self._engine.sample(masks, dropped)

    def result(self) -> dict[int, list[Sample]]:
        time.sleep(max(self._ends.popleft() - time.perf_counter(), 0))
        samples: dict[int, list[Sample]] = self._engine.result()
        return samples


def stream_all(url: str, options: dict[str, Any]) -> None:
    """Read every stream until this process is ended."""

    async def stream(client: httpx.AsyncClient, seed: int) -> None:
        prompt = random.Random(seed).choices(_WORDS, k=_CONTEXT)
        body = {"prompt": prompt, "max_tokens": 20_000, "stream": True, **options}
        async with client.stream("POST", "/v1/completions", json=body) as response:
            response.raise_for_status()
            async for _ in response.aiter_raw():
                await asyncio.sleep(0.05)  # the clients share two cores with the server

    async def run() -> None:
        async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
            await asyncio.gather(*(stream(client, seed) for seed in range(_STREAMS)))

    asyncio.run(run())


def idle_share(model: Path, asynchronous: bool, options: dict[str, Any]) -> float:
    device = Device("cuda", "a modelled device", 2**40, asynchronous=asynchronous)

    def load(files: list[Path], spec: ModelSpec, limits: Limits) -> Any:
        return TimedEngine(limits)

    backend = Backend("fake", device, load)
    with serving(model, "--parallel", _STREAMS, backend=backend) as server:
        clients = multiprocessing.get_context("spawn").Process(
            target=stream_all, args=(server.url, options)
        )
        clients.start()
        try:
            starts = server.engine.starts
            while len(starts) <= _MEASURED_STEPS:
                assert clients.is_alive(), "a client failed"
                time.sleep(0.5)
        finally:
            clients.terminate()
            clients.join()
    elapsed: float = starts[_MEASURED_STEPS] - starts[0]
    return 1 - _MEASURED_STEPS * _STEP_SECONDS / elapsed


def main() -> None:
    print(f"{_STREAMS} streams of {_CONTEXT} tokens, on a modelled device that takes 5 ms a step")
    with tempfile.TemporaryDirectory() as folder:
        model = stand_in_model(Path(folder), "qwen3_5_nothink")
        free = idle_share(model, asynchronous=True, options={})
        print(f"free replies: the device is idle {free:.1%} of the time", flush=True)
        watched = idle_share(model, asynchronous=True, options={"stop": "\0never"})
        print(f"each with a stop string: {watched:.1%}", flush=True)
        blocking = idle_share(model, asynchronous=False, options={})
        print(f"free replies, with no step launched ahead: {blocking:.1%}")
    sys.exit(0 if max(free, watched) < _TARGET else "a target was missed")


if __name__ == "__main__":
    main()
