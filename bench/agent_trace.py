"""The agent trace with `--history live` against `exact`: `python -m bench.agent_trace`."""

import argparse
import sys
import time
from contextlib import ExitStack
from typing import Any

from tests.models import SMOLLM2
from tests.serving import serving

from .trace import Trace

_HEADER = "turn           context | live: computed  first token | exact: computed  first token"


def timed_turn(server: Any, trace: Trace) -> tuple[float, dict[str, Any]]:
    """Seconds to the first token as the client sees it, and the `twinkv` report."""
    began, first, text = time.perf_counter(), 0.0, ""
    for chunk in server.chat(*trace.messages, stream=True, max_tokens=8):
        choice = chunk.choices[0]
        if choice.delta.content or choice.finish_reason:
            first = first or time.perf_counter() - began
        text += choice.delta.content or ""
    trace.messages.append({"role": "assistant", "content": text})
    return first, chunk.twinkv


def count_compiles() -> list[str]:
    import jax

    events: list[str] = []

    def listen(event: str, duration_secs: float, **_: object) -> None:
        if "compile" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    return events


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM2)
    parser.add_argument("--backend", default="jax")
    flags = parser.parse_args()
    with ExitStack() as stack:
        shared = ("--backend", flags.backend, "--ctx", 8192, "--cache-memory", "2GiB")
        live, exact = (
            stack.enter_context(serving(flags.model, *shared, "--history", history))
            for history in ("live", "exact")
        )
        compiles = count_compiles() if flags.backend == "jax" else []
        traces = [Trace(lambda text: len(live.service.model.tokenizer.encode(text))) for _ in "ab"]
        print(_HEADER)
        met = True
        for kind, _ in zip(*(trace.turns() for trace in traces), strict=True):
            (fast, ours), (slow, theirs) = map(timed_turn, (live, exact), traces)
            print(
                f"{kind:14} {ours['cached'] + ours['prefilled']:7} | {ours['prefilled']:14}"
                f" {fast:10.2f} s | {theirs['prefilled']:15} {slow:10.2f} s | {slow / fast:4.1f}x",
                flush=True,
            )
            if kind == "lost reminder":
                met &= ours["prefilled"] <= 48 and slow >= 10 * fast
        print(
            f"compiles in requests: {len(compiles)}; KV tokens copied: {live.engine.copied_tokens}"
        )
    sys.exit(0 if met and not compiles else "a target was missed")


if __name__ == "__main__":
    main()
