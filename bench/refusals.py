"""How soon oversized requests are refused, beside a live stream: `python -m bench.refusals`."""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import httpx

from tests.support.bodies import OVERSIZED, body_of
from tests.support.serving import COMMAND, command, user, wait_for


def main() -> None:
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
            met &= answer.is_client_error and wait < 3 and gap < 1
        done = True
    sys.exit(0 if met else "a target was missed")


if __name__ == "__main__":
    main()
