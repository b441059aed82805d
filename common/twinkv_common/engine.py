"""The seam between policy and compute. Every call is plain data with integer handles.

An engine keeps two kinds of thing under one byte budget: *sequences*, the attention KV of some
tokens, and *checkpoints*, a frozen recurrent state. Apart from that budget it has a fixed number
of *lanes*, each with the live recurrent state and the sampler state of one running request.
All calls come from the thread that made the engine.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, NamedTuple, Protocol

MAX_ALTERNATIVES = 20
EXPORT_TOKENS = 256  # the most in one export

Arrays = Mapping[str, Any]  # NumPy arrays on the host, with bfloat16 as uint16; see docs/disk.md


class CacheFullError(Exception):
    """The call would pass the byte budget, and changed nothing."""


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: penalties, bias, temperature, top-k, top-p, min-p."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on the tokens of the prompt and the reply
    presence_penalty: float = 0.0  # this and the next, on those of the reply alone
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    logprobs: int | None = None  # how many alternatives to report; None reports no logprobs
    keep_logits: bool = False  # for checks against a reference

    def noise_key(self, drawn: int) -> tuple[int, int]:
        """Two 32-bit words that fix the noise of one draw, whatever the batch or the engine."""
        digest = blake2b(f"{self.seed}:{drawn}".encode(), digest_size=8).digest()
        return int.from_bytes(digest[:4]), int.from_bytes(digest[4:])


class Row(NamedTuple):
    lane: int
    tokens: Sequence[int]
    sample: bool  # whether to draw the token that follows them
    # One for each draw, or none. Token t may be drawn if bit t % 8 of byte t // 8 is set.
    masks: Sequence[bytes] = ()
    drafted: int = 0  # how many of the tokens, after a first one, are guesses
    again: bool = False  # a hint: the lane's next row will be just the token that this one draws

    def agrees(self, turn: int, token: int) -> bool:
        """Whether that draw was the guess that follows it, so that another draw is due."""
        return turn < self.drafted and token == self.tokens[turn + 1]


class Sample(NamedTuple):
    """Logprobs and logits are the model's own, before any sampling setting."""

    token: int
    logprob: float | None = None
    alternatives: Sequence[tuple[int, float]] = ()
    logits: Sequence[float] = ()


class Engine(Protocol):
    """After any exception but `CacheFullError`, only `reset` may be called."""

    def warm_up(self) -> None:
        """Do once, on an empty cache, whatever would make a first request slow."""

    def open(self, source: int | None, length: int, capacity: int) -> int:
        """A new sequence with the first `length` tokens of `source` and room for `capacity`."""

    def reserve(self, sequence: int, capacity: int) -> None:
        """Make room for the sequence to grow to `capacity` tokens."""

    def trim(self, sequence: int, length: int) -> None:
        """Keep the first `length` tokens. The sequence needs `reserve` before it grows again."""

    def checkpoint(self, lane: int) -> int:
        """Freeze a copy of the lane's recurrent state."""

    def release(self, handle: int) -> None:
        """Free a sequence or a checkpoint."""

    def start(
        self,
        lane: int,
        sequence: int,
        checkpoint: int | None,
        settings: Sampling,
        prompt: Sequence[int],
        reply: Sequence[int],
    ) -> None:
        """Point a lane at the end of a sequence, with the recurrent state saved there.

        `prompt` and `reply` (not empty after a pause) feed the penalties and the count of draws.
        """

    def step(self, rows: Sequence[Row]) -> list[list[Sample]]:
        """Append each row's tokens to its lane, within the room reserved, and return its draws.

        A drafted row draws after each of its tokens, up to the first draw that differs from the
        guess. A draw's noise does not depend on the draft, so neither does the reply.
        """

    def commit(self, kept: Mapping[int, int]) -> None:
        """Must follow a step that had drafts: keep so many of each drafted lane's tokens.

        Nothing is rewound. The recurrence runs again, from the state before the step.
        """

    def draft(self, pending: Mapping[int, int]) -> dict[int, list[int]]:
        """The MTP head's guesses for each lane, to follow the token that it has yet to consume."""

    def slide(self, source: int, ranges: Sequence[range], capacity: int) -> int:
        """A new sequence of these ranges of `source`, with the keys turned to their new places."""

    def export(self, handle: int, tokens: range) -> Arrays:
        """A copy that any engine reads: of these tokens of a sequence, or if none, a checkpoint."""

    def restore(self, lane: int, arrays: Arrays, tokens: range) -> None:
        """Append these tokens of exported KV to a lane, or give it an exported checkpoint."""

    def used_bytes(self) -> int:
        """What sequences and checkpoints take of the budget."""

    def reset(self) -> None:
        """Forget every sequence, checkpoint and lane."""
