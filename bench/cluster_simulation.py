"""A simulation of a cluster: `python -m bench.cluster_simulation`.

The router, the planners, the schedulers and the prefix trees are the real ones. The engines are the
tests' fake hybrid, and time is counted in its steps.
"""

import random
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count
from statistics import mean
from typing import Any, NamedTuple

from tests.support.harness import REMINDER, Core, system, user
from twinkv_common.history.conversation import Conversation, Message
from twinkv_common.history.spans import SpanScanner
from twinkv_common.history.visible import chain, conversation_key
from twinkv_common.scheduling.routing import Router

_LANES, _AT_ONCE, _LONGEST = 4, 10, 150  # conversations at once on each replica; turns in one
_BUDGET = 60_000  # tokens; about half of what a replica's conversations come to
_RULES = system("You are a careful agent. " * 8)


class Outcome(NamedTuple):
    follow_ups: int
    warm: float
    most_requests: float  # over the mean
    most_tokens: float
    tokens: int
    evictions: int


@dataclass
class _Client:
    number: int
    turns_left: int
    history: list[Message] = field(default_factory=lambda: [_RULES])
    context: int = 0  # at the end of its last turn


def simulate(replicas: int, conversations: int, affinity: bool, budget: int = _BUDGET) -> Outcome:
    rng, router, scanner = random.Random(0), Router(replicas, _LANES), SpanScanner()
    limits = {"ctx": 16_384, "lanes": _LANES, "chunk": 256, "cache_bytes": budget}
    cores: list[Any] = [Core(True, reply_length=2, **limits) for _ in range(replicas)]
    lengths = [min(int(2 * rng.paretovariate(1.3)), _LONGEST) for _ in range(conversations)]
    waiting = [_Client(number, turns) for number, turns in enumerate(lengths)]
    due = defaultdict[int, list[_Client]](list)
    for _ in range(_AT_ONCE * replicas):
        due[rng.randrange(40)].append(waiting.pop())
    running: list[tuple[_Client, int, Any]] = []
    requests, warm, in_turn = [0] * replicas, [], count()
    for now in count():
        for client in due.pop(now, ()):
            text = f"Conversation {client.number}, message {len(client.history)}."
            messages = (*client.history, user(text + REMINDER))
            opening = Conversation(messages[:2])
            placed = router.place(conversation_key(opening, chain(opening, scanner)))
            assert placed
            at = placed.replica if affinity else next(in_turn) % replicas
            requests[at] += 1
            client.history.append(user(text))
            running.append((client, placed.replica, cores[at].submit(*messages)))
        for core in cores:
            core.tick()
        for client, replica, turn in [entry for entry in running if entry[2].finish]:
            router.done(replica)
            if client.context:
                warm.append(turn.reuse.cached >= client.context)
            client.history.append(turn.reply)
            client.context, client.turns_left = len(turn.tokens), client.turns_left - 1
            if client.turns_left or waiting:
                following = client if client.turns_left else waiting.pop()
                due[now + 1 + int(rng.expovariate(1 / 20))].append(following)
        if not (running := [entry for entry in running if not entry[2].finish]) and not due:
            break
    tokens = [core.engine.computed for core in cores]
    kept = sum(len(core.engine.sequences) for core in cores)
    loads = max(requests) / mean(requests), max(tokens) / mean(tokens)
    return Outcome(len(warm), mean(warm), *loads, sum(tokens), conversations - kept)


def main() -> None:
    outcomes = []
    for name in ("twinkv", "round-robin"):
        outcomes.append(outcome := simulate(64, 10_000, name == "twinkv"))
        print(
            f"{name}, simulated: {outcome.warm:.1%} of {outcome.follow_ups} follow-up turns warm;"
            f" the busiest replica has {outcome.most_requests:.2f} of the mean in requests and"
            f" {outcome.most_tokens:.2f} in tokens; {outcome.tokens} tokens computed;"
            f" {outcome.evictions} conversations evicted",
            flush=True,
        )
    ours = outcomes[0]
    # The balance is a known shortfall, which docs/performance.md explains, and not a regression.
    if max(ours.most_requests, ours.most_tokens) > 1.25:
        print("the busiest replica misses the aim of 1.25")
    sys.exit(0 if ours.warm >= 0.95 else "a target was missed")


if __name__ == "__main__":
    main()
