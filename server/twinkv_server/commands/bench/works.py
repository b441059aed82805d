"""What is timed. Every work goes through streamed Chat Completions, as a client sees them."""

import secrets
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from ..client import Remote, ReplyError
from .trace import Message, Trace, filler

SPEED = "tokens/s"

_SHORT_PROMPT = 16
_LONG_PROMPT = 8000  # with its template, it fits a context of 8,192
_ENDLESS_REPLY = 1024
_WRITE_ON = "\nWrite a thousand more lines like these."


class Figure(NamedTuple):
    value: float
    passes_per_second: float = 0  # through the weights, at the least
    kv_tokens: int = 0  # read in each pass


class TimedReply(NamedTuple):
    began: float
    arrivals: list[float]  # of each chunk that has text, else of the reply's end
    text: str
    prompt_tokens: int
    reply_tokens: int

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.began


@dataclass(frozen=True)
class Client:
    """Makes and times the requests to one contestant. Each stream's thread may use it."""

    remote: Remote
    count_tokens: Callable[[str], int]  # the same for every contestant, so all get the same text
    reply_tokens: int
    stop_tokens: Iterable[int] = ()

    def prompt(self, tokens: int) -> list[Message]:
        text = _new_opening() + filler(tokens, seed=tokens, count=self.count_tokens) + _WRITE_ON
        return [{"role": "user", "content": text}]

    def send(
        self,
        messages: list[Message],
        max_tokens: int,
        keep_reading: Callable[[], bool] = lambda: True,
    ) -> TimedReply:
        """A reply that `keep_reading` ends early has no token counts."""
        # Servers have two ways to be told not to stop early, and ignore the one that they lack.
        body: dict[str, Any] = {
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logit_bias": {str(token): -100 for token in self.stop_tokens},
            "stream_options": {"include_usage": True},
        }
        arrivals = []
        text = ""
        usage: dict[str, int] = {}
        began = time.perf_counter()
        for chunk in self.remote.chat(body):
            usage = chunk.get("usage") or usage
            delta = _delta(chunk)
            if delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning"):
                arrivals.append(time.perf_counter())
                text += delta.get("content") or ""
                if not keep_reading():
                    return TimedReply(began, arrivals, text, prompt_tokens=0, reply_tokens=0)
        if not arrivals:
            arrivals.append(time.perf_counter())
        if "prompt_tokens" not in usage or "completion_tokens" not in usage:
            raise ReplyError("its stream reports no usage")
        return TimedReply(
            began,
            arrivals,
            text,
            prompt_tokens=usage["prompt_tokens"],
            reply_tokens=usage["completion_tokens"],
        )


def _delta(chunk: dict[str, Any]) -> dict[str, Any]:
    """Some servers send the usage in a chunk with no choices."""
    if not chunk.get("choices"):
        return {}
    return chunk["choices"][0].get("delta") or {}


def _new_opening() -> str:
    """First words that no cache has seen, so that none of the prompt is reused."""
    return f"{secrets.randbelow(10**9):09}\n"


def _prefill(client: Client, tokens: int) -> list[Figure]:
    reply = client.send(client.prompt(tokens), max_tokens=1)
    seconds = reply.first_token_seconds
    return [Figure(reply.prompt_tokens / seconds, passes_per_second=1 / seconds)]


def _decode(client: Client, context: int = _SHORT_PROMPT, streams: int = 1) -> list[Figure]:
    prompts = [client.prompt(context) for _ in range(streams)]
    with ThreadPoolExecutor(streams) as pool:
        replies = list(pool.map(partial(client.send, max_tokens=client.reply_tokens), prompts))
    if any(len(reply.arrivals) < 2 for reply in replies):
        raise ReplyError("a reply was too short to time")
    tokens = sum(reply.reply_tokens for reply in replies)
    if streams == 1:
        start = replies[0].arrivals[0]
        tokens -= 1  # the first token belongs to the prefill
    else:
        # Servers order several streams' prefills differently, so these count from the requests.
        start = min(reply.began for reply in replies)
    speed = tokens / (max(reply.arrivals[-1] for reply in replies) - start)
    kv_tokens = sum(reply.prompt_tokens for reply in replies)
    return [Figure(speed, passes_per_second=speed / streams, kv_tokens=kv_tokens)]


def _agent(client: Client) -> list[Figure]:
    trace = Trace(client.count_tokens, opening=_new_opening())
    waits = defaultdict(list)
    for kind in trace.turns():
        reply = client.send(trace.messages, max_tokens=8)
        trace.messages.append({"role": "assistant", "content": reply.text})
        waits[kind].append(reply.first_token_seconds)
    later_turns = waits["file read"] + waits["lost reminder"]
    return [
        Figure(statistics.median(later_turns)),
        Figure(max(later_turns)),
        Figure(statistics.mean(waits["lost reminder"])),
    ]


def _pause(client: Client) -> list[Figure]:
    """The longest gap in a stream while another request prefills, as a share of that prefill."""
    stream_began = threading.Event()
    prefill_ended = threading.Event()

    def keep_reading() -> bool:
        stream_began.set()
        return not prefill_ended.is_set()

    with ThreadPoolExecutor(1) as pool:
        prompt = client.prompt(_SHORT_PROMPT)
        stream = pool.submit(client.send, prompt, _ENDLESS_REPLY, keep_reading)
        stream.add_done_callback(lambda _: stream_began.set())  # it may fail before any token
        stream_began.wait()
        try:
            prefill = client.send(client.prompt(_LONG_PROMPT), max_tokens=1)
        finally:
            prefill_ended.set()
    arrivals = stream.result().arrivals
    if len(arrivals) < 2 or arrivals[-1] < prefill.began + 0.9 * prefill.first_token_seconds:
        raise ReplyError("the stream ended before the prefill did")
    longest_gap = max(later - earlier for earlier, later in pairwise(arrivals))
    return [Figure(longest_gap / prefill.first_token_seconds)]


class Work(NamedTuple):
    rows: dict[str, str]  # the title and the unit of each figure
    run: Callable[[Client], list[Figure]]
    context: int  # the longest that it needs, less the reply


WORKS = {
    "prefill-512": Work({"prefill, 512": SPEED}, partial(_prefill, tokens=512), context=512),
    "prefill-2k": Work({"prefill, 2k": SPEED}, partial(_prefill, tokens=2048), context=2048),
    "prefill-8k": Work(
        {"prefill, 8k": SPEED}, partial(_prefill, tokens=_LONG_PROMPT), context=_LONG_PROMPT
    ),
    "decode": Work({"decode": SPEED}, _decode, context=128),
    "decode-4k": Work({"decode at 4k": SPEED}, partial(_decode, context=4096), context=4096),
    "streams-4": Work({"4 streams": SPEED}, partial(_decode, streams=4), context=1024),
    "streams-8": Work({"8 streams": SPEED}, partial(_decode, streams=8), context=2048),
    "agent": Work(
        {"agent turn, median": "s", "agent turn, worst": "s", "after a dropped reminder": "s"},
        _agent,
        context=5120,
    ),
    "pause": Work(
        {"pause in an 8k prefill": "of it"}, _pause, context=_LONG_PROMPT + _ENDLESS_REPLY
    ),
}
