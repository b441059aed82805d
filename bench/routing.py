"""What a cluster adds to the first token: `python -m bench.routing`."""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tests.support.models import HYBRID
from tests.support.serving import COMMAND, command, user


def first_token(server: Any) -> float:
    """Of a warm turn. It carries 120 KB, as an agent's does, in a field that is ignored."""
    began, wait = time.perf_counter(), 0.0
    for chunk in server.chat(user("Thank you."), stream=True, max_tokens=2, user="x" * 120_000):
        wait = wait or (time.perf_counter() - began if chunk.choices[0].delta.content else 0)
    return wait


def main() -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = [
            stack.enter_context(command([*COMMAND, "serve", HYBRID, *flags], folder / name))
            for name, flags in (("alone", []), ("cluster", ["--replicas", "2"]))
        ]
        rounds = [list(map(first_token, servers)) for _ in range(105)][5:]
    added = sorted(1000 * (routed - alone) for alone, routed in rounds)
    print(
        f"alone {1000 * statistics.median(r[0] for r in rounds):.1f} ms; routing adds a median of"
        f" {statistics.median(added):.1f} ms, and {added[94]:.1f} at the 95th percentile"
    )
    sys.exit(0 if statistics.median(added) < 30 else "the target was missed")


if __name__ == "__main__":
    main()
