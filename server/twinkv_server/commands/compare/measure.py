"""Sends each turn to one side and then the other, and works out where they differ.

The fields' names are the keys of the JSON that the command prints.
"""

import secrets
import time
from dataclasses import dataclass
from statistics import median
from typing import Any

from twinkv_common.engine import MAX_ALTERNATIVES

from ..bench.trace import REMINDER
from ..client import Remote

Token = dict[str, Any]  # with its bytes and logprobs, as the API gives it

_DECISIONS = ("match", "cached", "prefilled", "hidden", "dropped", "shifts")
_DECISIONS_WITHOUT_COUNTS = ("match", "dropped", "shifts")


@dataclass
class Reply:
    text: str
    tokens: list[Token]
    cache: dict[str, Any]  # the decisions in the server's report
    first_token_seconds: float
    tokens_per_second: float | None


@dataclass
class Fork:
    """The first token at which the two replies differ."""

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


@dataclass
class Comparison:
    sides: list[dict[str, Any]]  # each server's facts, and its median speeds
    same_replies: bool
    same_decisions: bool
    largest_error: float | None
    turns: list[Turn]

    @staticmethod
    def of(facts: list[dict[str, Any]], turns: list[Turn]) -> "Comparison":
        sides = [
            own | _median_speeds([turn.replies[number] for turn in turns])
            for number, own in enumerate(facts)
        ]
        errors = [turn.largest_error for turn in turns if turn.largest_error is not None]
        return Comparison(
            sides=sides,
            same_replies=not any(turn.fork for turn in turns),
            same_decisions=all(turn.same_decisions for turn in turns),
            largest_error=max(errors, default=None),
            turns=turns,
        )


def converse(sides: list[Remote], prompts: list[str], max_tokens: int) -> list[Turn]:
    """Each turn carries a reminder that the next one drops, as an agent's does."""
    turns: list[Turn] = []
    histories: list[list[dict[str, str]]] = [[], []]
    options = {"max_tokens": max_tokens, "prompt_cache_key": secrets.token_hex(8)}
    # Under `--history exact`, an idle job races the next turn, so the token counts vary by chance.
    counts_are_stable = any(side.facts["history"] != "exact" for side in sides)
    for prompt in prompts:
        replies = []
        for side, history in zip(sides, histories, strict=True):
            messages = [*history, {"role": "user", "content": prompt + REMINDER}]
            reply = _request(side, options | {"messages": messages})
            replies.append(reply)
            history.append({"role": "user", "content": prompt})
            history.append({"role": "assistant", "content": reply.text})
        same_history = not any(turn.fork for turn in turns)
        turns.append(_compare_turn(prompt, replies, same_history, counts_are_stable))
    return turns


def _request(side: Remote, body: dict[str, Any]) -> Reply:
    body = body | {"temperature": 0, "logprobs": True, "top_logprobs": MAX_ALTERNATIVES}
    text = ""
    tokens: list[Token] = []
    first_token_at = 0.0
    began = time.perf_counter()
    for chunk in side.chat(body):
        [choice] = chunk["choices"]
        text += choice["delta"].get("content") or ""
        if choice["logprobs"]:
            tokens += choice["logprobs"].get("content", [])
        if not first_token_at and (tokens or choice["finish_reason"]):
            first_token_at = time.perf_counter()
    later_tokens = chunk["usage"]["completion_tokens"] - 1
    speed = None
    if later_tokens:
        speed = later_tokens / (time.perf_counter() - first_token_at)
    return Reply(
        text=text,
        tokens=tokens,
        cache={name: chunk["twinkv"][name] for name in _DECISIONS},
        first_token_seconds=first_token_at - began,
        tokens_per_second=speed,
    )


def _compare_turn(
    prompt: str, replies: list[Reply], same_history: bool, counts_are_stable: bool
) -> Turn:
    left, right = replies
    # Earlier replies of different lengths leave different counts, through no difference of policy.
    compared = _DECISIONS if same_history and counts_are_stable else _DECISIONS_WITHOUT_COUNTS
    same_decisions = all(left.cache[name] == right.cache[name] for name in compared)
    turn = Turn(prompt, replies, same_history=same_history, same_decisions=same_decisions)
    if same_history:
        turn.fork = _find_fork(left.tokens, right.tokens)
        turn.largest_error = _largest_error(left.tokens, right.tokens)
    return turn


def _find_fork(left: list[Token], right: list[Token]) -> Fork | None:
    position = _shared_length(left, right)
    if position == len(left) == len(right):
        return None
    fork = Fork(position, tokens=[], margins=[])
    for tokens in (left, right):
        if position == len(tokens):
            fork.tokens.append("")
            fork.margins.append(None)
        else:
            best, second, *_ = tokens[position]["top_logprobs"]
            fork.tokens.append(tokens[position]["token"])
            fork.margins.append(best["logprob"] - second["logprob"])
    return fork


def _largest_error(left: list[Token], right: list[Token]) -> float | None:
    """Logits compare up to and at the fork, where the contexts are still the same."""
    comparable = _shared_length(left, right) + 1
    errors = []
    for left_token, right_token in zip(left[:comparable], right, strict=False):
        ours = _alternatives(left_token)
        theirs = _alternatives(right_token)
        errors += [abs(ours[spelling] - theirs[spelling]) for spelling in ours.keys() & theirs]
    return max(errors, default=None)


def _shared_length(left: list[Token], right: list[Token]) -> int:
    for position, (left_token, right_token) in enumerate(zip(left, right, strict=False)):
        if left_token["bytes"] != right_token["bytes"]:
            return position
    return min(len(left), len(right))


def _alternatives(token: Token) -> dict[bytes, float]:
    """Logprobs by spelling. Of two tokens with one spelling, the likelier counts."""
    logprobs: dict[bytes, float] = {}
    for alternative in token["top_logprobs"]:
        logprobs.setdefault(bytes(alternative["bytes"]), alternative["logprob"])
    return logprobs


def _median_speeds(replies: list[Reply]) -> dict[str, float]:
    speeds = [reply.tokens_per_second for reply in replies if reply.tokens_per_second]
    return {
        "first_token_seconds": median(reply.first_token_seconds for reply in replies),
        "tokens_per_second": median(speeds or [0]),
    }
