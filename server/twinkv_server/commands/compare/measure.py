"""Sends each turn to one side and then the other, and works out where they differ."""

import secrets
import time
from dataclasses import dataclass
from typing import Any

from twinkv_common.engine import MAX_ALTERNATIVES

from ..bench.trace import REMINDER
from ..client import Remote

_DECISIONS = ("match", "cached", "prefilled", "hidden", "dropped", "shifts")


@dataclass
class Reply:
    text: str
    tokens: list[dict[str, Any]]  # with their logprobs, as the API gives them
    cache: dict[str, Any]
    first_token_seconds: float
    tokens_per_second: float | None


@dataclass
class Fork:
    position: int
    tokens: list[str]  # "" where that reply ended
    margins: list[float | None]  # how far each side's best logit stood above its second


@dataclass
class Turn:
    prompt: str
    replies: list[Reply]
    same_history: bool  # else the two sides were asked different things
    same_decisions: bool
    fork: Fork | None = None
    largest_error: float | None = None


def converse(sides: list[Remote], prompts: list[str], max_tokens: int) -> list[Turn]:
    """Each turn carries a reminder that the next one drops, as an agent's does."""
    turns: list[Turn] = []
    histories: list[list[dict[str, str]]] = [[], []]
    options = {"max_tokens": max_tokens, "prompt_cache_key": secrets.token_hex(8)}
    for prompt in prompts:
        asked, same = {"role": "user", "content": prompt + REMINDER}, not any(t.fork for t in turns)
        replies = [
            _ask(side, options | {"messages": [*history, asked]})
            for side, history in zip(sides, histories, strict=True)
        ]
        for history, reply in zip(histories, replies, strict=True):
            history += [asked | {"content": prompt}, {"role": "assistant", "content": reply.text}]
        # Replies of different lengths leave different counts, through no difference of policy.
        # So does the idle work of `--history exact`, which races the next turn.
        racing = all(side.facts["history"] == "exact" for side in sides)
        compared = _DECISIONS if same and not racing else ("match", "dropped", "shifts")
        agreed = all(replies[0].cache[key] == replies[1].cache[key] for key in compared)
        turns.append(turn := Turn(prompt, replies, same, agreed))
        if same:
            turn.fork, turn.largest_error = _differences(*(reply.tokens for reply in replies))
    return turns


def _ask(side: Remote, body: dict[str, Any]) -> Reply:
    began, first, text, tokens = time.perf_counter(), 0.0, "", []
    chunk: dict[str, Any] = {}
    for chunk in side.chat(
        body | {"temperature": 0, "logprobs": True, "top_logprobs": MAX_ALTERNATIVES}
    ):
        [choice] = chunk["choices"]
        text += choice["delta"].get("content") or ""
        tokens += (choice["logprobs"] or {}).get("content", [])
        first = first or (time.perf_counter() if tokens or choice["finish_reason"] else 0)
    later = chunk["usage"]["completion_tokens"] - 1
    speed = later / (time.perf_counter() - first) if later else None
    return Reply(text, tokens, {k: chunk["twinkv"][k] for k in _DECISIONS}, first - began, speed)


def _differences(
    a: list[dict[str, Any]], b: list[dict[str, Any]]
) -> tuple[Fork | None, float | None]:
    """Logits compare up to the fork, where the contexts are still the same."""
    pairs = list(zip(a, b, strict=False))
    at = next((n for n, (x, y) in enumerate(pairs) if x["bytes"] != y["bytes"]), len(pairs))
    errors = []
    for pair in pairs[: at + 1]:
        # Reversed, so that of two tokens with one spelling the likelier counts.
        x, y = ({bytes(t["bytes"]): t["logprob"] for t in p["top_logprobs"][::-1]} for p in pair)
        errors += [abs(x[token] - y[token]) for token in x.keys() & y.keys()]
    if at == len(a) == len(b):
        return None, max(errors, default=None)
    ranked = [side[at]["top_logprobs"] if at < len(side) else None for side in (a, b)]
    return Fork(
        at,
        [side[at]["token"] if at < len(side) else "" for side in (a, b)],
        [best[0]["logprob"] - best[1]["logprob"] if best else None for best in ranked],
    ), max(errors, default=None)
