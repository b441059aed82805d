"""How soon oversized requests are refused: `python -m bench.refusals`.

First on a real model, beside a live stream. Then with shift on, over the fake engine at a long
context, where what a cut can drop must be served instead.
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import httpx

from tests.support.bodies import OVERSIZED, body_of
from tests.support.families import FAMILIES
from tests.support.huge import FITS_WHEN_CUT, NEVER_FITS, PATHS, Dialogue
from tests.support.serving import COMMAND, command, scripted, user, wait_for

_TARGET_SECONDS = 3
_LONG_CONTEXT = 2**18


def beside_a_stream() -> bool:
    bodies = {name: body_of(name).encode() for name in OVERSIZED}
    arrivals: list[float] = []
    met, done = True, False
    with (
        tempfile.TemporaryDirectory() as folder,
        command([*COMMAND, "serve", "--speculate", "off"], Path(folder, "log")) as server,
        ThreadPoolExecutor(1) as pool,
    ):

        def listen() -> None:
            with server.chat(user("Count."), stream=True, logit_bias={"2": -100}) as stream:
                for _ in stream:
                    arrivals.append(time.perf_counter())
                    if done:
                        return

        pool.submit(listen)
        wait_for(lambda: len(arrivals) > 5)
        for name, body in bodies.items():
            first, began = len(arrivals) - 1, time.perf_counter()
            answer = httpx.post(f"{server.url}/v1/chat/completions", content=body, timeout=60)
            wait = time.perf_counter() - began
            time.sleep(0.2)
            gap = max(b - a for a, b in pairwise([*arrivals[first:], time.perf_counter()]))
            print(f"{name}: {answer.status_code} in {wait:.2f} s; longest gap {gap:.2f} s")
            met &= answer.is_client_error and wait < _TARGET_SECONDS and gap < 1
        done = True
    return met


def answer_with_shift(model: Path, path: str, dialogue: Dialogue) -> tuple[int, float]:
    """The status, and the seconds that it took on a new server, which has no tokens cached."""
    body = json.dumps(dialogue.body(path))
    with scripted("--ctx", _LONG_CONTEXT, "--context-shift", "rebuild", model=model) as server:
        began = time.perf_counter()
        answer = httpx.post(server.url + path, content=body, timeout=600)
        return answer.status_code, time.perf_counter() - began


def with_shift() -> bool:
    met = True
    with tempfile.TemporaryDirectory() as folder:
        model = FAMILIES["qwen3_5_think"].model(Path(folder))
        for name, make in (NEVER_FITS | FITS_WHEN_CUT).items():
            for path in PATHS:
                status, wait = answer_with_shift(model, path, make())
                print(f"with shift, a huge {name}, {path}: {status} in {wait:.2f} s", flush=True)
                if name in NEVER_FITS:
                    met &= status == 400 and wait < _TARGET_SECONDS
                else:
                    met &= status == 200
    return met


def main() -> None:
    met = beside_a_stream()
    met &= with_shift()
    sys.exit(0 if met else "a target was missed")


if __name__ == "__main__":
    main()
