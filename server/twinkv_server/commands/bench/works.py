"""What is timed. Every work goes through streamed Chat Completions, as a client sees them."""

import secrets
import statistics
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from ..client import Remote, ReplyError
from .trace import Message, Trace, filler

_SHORT, _LONG = 16, 8000  # with its template, the long one fits a context of 8,192
_WRITE_ON = "\nWrite a thousand more lines like these."


class Figure(NamedTuple):
    value: float
    passes: float = 0  # through the weights, each second, at the least
    kv_tokens: int = 0  # read in each pass


class Timed(NamedTuple):
    began: float
    arrivals: list[float]  # of each chunk that has text, else of the reply's end
    text: str
    prompt_tokens: int
    reply_tokens: int

    @property
    def wait(self) -> float:
        return self.arrivals[0] - self.began


@dataclass(frozen=True)
class Client:
    remote: Remote
    count: Callable[[str], int]  # the same for every contestant, so that all get the same text
    reply_tokens: int
    stop_tokens: Iterable[int] = ()

    def prompt(self, tokens: int) -> list[Message]:
        """Its first words are new, so that no cache has any of it."""
        text = f"{secrets.randbelow(10**9):09}\n{filler(tokens, tokens, self.count)}{_WRITE_ON}"
        return [{"role": "user", "content": text}]

    def send(
        self, messages: list[Message], tokens: int, go_on: Callable[[], bool] = lambda: True
    ) -> Timed:
        # Servers have two ways to be told not to stop early, and ignore the one that they lack.
        body: dict[str, Any] = {
            "messages": messages,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logit_bias": dict.fromkeys(map(str, self.stop_tokens), -100),
            "stream_options": {"include_usage": True},
        }
        began, arrivals, text, usage = time.perf_counter(), [], "", dict[str, int]()
        for chunk in self.remote.chat(body):
            usage = chunk.get("usage") or usage
            delta = (chunk.get("choices") or [{}])[0].get("delta") or {}
            if any(delta.get(key) for key in ("content", "reasoning_content", "reasoning")):
                arrivals.append(time.perf_counter())
                text += delta.get("content") or ""
                if not go_on():
                    return Timed(began, arrivals, text, 0, 0)
        if not {"prompt_tokens", "completion_tokens"} <= usage.keys():
            raise ReplyError("its stream reports no usage")
        counts = usage["prompt_tokens"], usage["completion_tokens"]
        return Timed(began, arrivals or [time.perf_counter()], text, *counts)


def _prefill(client: Client, tokens: int) -> list[Figure]:
    timed = client.send(client.prompt(tokens), 1)
    return [Figure(timed.prompt_tokens / timed.wait, 1 / timed.wait)]


def _decode(client: Client, context: int, streams: int) -> list[Figure]:
    with ThreadPoolExecutor(streams) as pool:
        prompts = [client.prompt(context) for _ in range(streams)]
        runs = list(pool.map(client.send, prompts, [client.reply_tokens] * streams))
    if any(len(run.arrivals) < 2 for run in runs):
        raise ReplyError("a reply was too short to time")
    # Servers order several streams' prefills differently, so those count from the requests.
    start = min(run.began for run in runs) if streams > 1 else runs[0].arrivals[0]
    tokens = sum(run.reply_tokens for run in runs) - (streams == 1)
    speed = tokens / (max(run.arrivals[-1] for run in runs) - start)
    return [Figure(speed, speed / streams, sum(run.prompt_tokens for run in runs))]


def _agent(client: Client) -> list[Figure]:
    trace = Trace(client.count, opening=f"{secrets.randbelow(10**9):09}\n")
    waits: dict[str, list[float]] = {}
    for kind in trace.turns():
        timed = client.send(trace.messages, 8)
        trace.messages.append({"role": "assistant", "content": timed.text})
        waits.setdefault(kind, []).append(timed.wait)
    later, lost = waits["file read"] + waits["lost reminder"], waits["lost reminder"]
    return [Figure(statistics.median(later)), Figure(max(later)), Figure(statistics.mean(lost))]


def _pause(client: Client) -> list[Figure]:
    """The longest gap in a stream while another request prefills, as a share of that prefill."""
    flowing, done = threading.Event(), threading.Event()

    def go_on() -> bool:
        flowing.set()
        return not done.is_set()

    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(client.send, client.prompt(_SHORT), 1024, go_on)
        stream.add_done_callback(lambda _: flowing.set())
        flowing.wait()
        try:
            prefill = client.send(client.prompt(_LONG), 1)
        finally:
            done.set()
    arrivals = stream.result().arrivals
    if len(arrivals) < 2 or arrivals[-1] < prefill.began + 0.9 * prefill.wait:
        raise ReplyError("the stream ended before the prefill did")
    return [Figure(max(b - a for a, b in pairwise(arrivals)) / prefill.wait)]


class Work(NamedTuple):
    rows: dict[str, str]  # the name and the unit of each figure
    context: int  # the longest that it needs, less the reply
    run: Callable[[Client], list[Figure]]


SPEED = "tokens/s"
_AGENT_ROWS = ("agent turn, median", "agent turn, worst", "after a dropped reminder")
WORKS = {
    "prefill-512": Work({"prefill, 512": SPEED}, 512, lambda c: _prefill(c, 512)),
    "prefill-2k": Work({"prefill, 2k": SPEED}, 2048, lambda c: _prefill(c, 2048)),
    "prefill-8k": Work({"prefill, 8k": SPEED}, _LONG, lambda c: _prefill(c, _LONG)),
    "decode": Work({"decode": SPEED}, 128, lambda c: _decode(c, _SHORT, 1)),
    "decode-4k": Work({"decode at 4k": SPEED}, 4096, lambda c: _decode(c, 4096, 1)),
    "streams-4": Work({"4 streams": SPEED}, 1024, lambda c: _decode(c, _SHORT, 4)),
    "streams-8": Work({"8 streams": SPEED}, 2048, lambda c: _decode(c, _SHORT, 8)),
    "agent": Work(dict.fromkeys(_AGENT_ROWS, "s"), 5120, _agent),
    "pause": Work({"pause in an 8k prefill": "of it"}, _LONG + 1024, _pause),
}
