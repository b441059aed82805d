"""The agent trace under each `--history`, and after pauses: `python -m bench.agent_trace`."""

import argparse
import sys
import time
from typing import Any

import psutil

from tests.support.models import SMOLLM2
from tests.support.serving import serving
from twinkv_server.commands.bench.trace import Trace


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


def lost_reminders(server: Any, pauses: bool) -> list[tuple[float, int]]:
    trace, turns = Trace(lambda text: len(server.service.model.tokenizer.encode(text))), []
    for kind in trace.turns():
        while pauses and kind == "lost reminder" and psutil.Process().cpu_percent(0.3) > 30:
            pass
        wait, report = timed_turn(server, trace)
        turns += [(wait, report["prefilled"])] * (kind == "lost reminder")
    return turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM2)
    parser.add_argument("--backend", default="jax")
    flags, met = parser.parse_args(), True
    shared = ("--backend", flags.backend, "--ctx", 8192, "--cache-memory", "1GiB")
    for history, pauses in (("live", False), ("exact", False), ("exact", True)):
        with serving(flags.model, *shared, "--history", history) as server:
            turns = lost_reminders(server, pauses)
        shown = "; ".join(f"{tokens} tokens in {wait:.2f} s" for wait, tokens in turns)
        print(f"{history}{', after a pause' * pauses}: {shown}", flush=True)
        if history == "live" or pauses:
            met &= all(tokens <= 48 for _, tokens in turns)
    sys.exit(0 if met else "a target was missed")


if __name__ == "__main__":
    main()
