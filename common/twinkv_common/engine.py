"""The seam between policy and compute. Every call is plain data with integer handles.

An engine keeps two kinds of thing under one byte budget. A *sequence* is the per-token state (the
KV) of some tokens, and can be cut anywhere. A *checkpoint* is a frozen copy of the state that
cannot be rewound, such as a recurrence or a sliding window. Apart from that budget an engine has a
fixed number of *lanes*, each with the live state and the sampler of one running request.

A step is three calls, and only the last waits for the device:

    launch(rows)    queue the forward pass
    sample(masks)   queue the sampling
    result()        read the tokens

To keep the device busy, the next step may be launched before this one is read. Its rows are then
*chained*: their input is the token just sampled, which has not left the device.

    launch(n)  sample(n)  launch(n+1)  result(n)  sample(n+1)  launch(n+2)  result(n+1) ...

By the time of `sample(n+1)`, the caller has seen token n. If that token ended a reply, the caller
drops the row, and the lane stands as if step n+1 had never been launched.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, NamedTuple, Protocol

MAX_ALTERNATIVES = 20  # the most logprobs for one token
EXPORT_TOKENS = 256  # the most in one `export_kv`
FROM_HEAD = -2  # in a row, a token that the MTP head drafts on the device, in the same step

Arrays = Mapping[str, Any]  # NumPy arrays on the host, with bfloat16 as uint16; see docs/disk.md
# For each lane, one mask for each sample. Token t is allowed if bit t % 8 of byte t // 8 is set.
Masks = Mapping[int, Sequence[bytes]]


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

    def noise_key(self, index: int) -> tuple[int, int]:
        """Two 32-bit words that fix a reply token's noise, whatever the batch or the engine."""
        digest = blake2b(f"{self.seed}:{index}".encode(), digest_size=8).digest()
        return int.from_bytes(digest[:4]), int.from_bytes(digest[4:])


class Row(NamedTuple):
    """One lane's part of a step. Either all the rows of a step are chained, or none is."""

    lane: int
    tokens: Sequence[int]  # empty if chained
    sample: bool  # whether to sample the token that follows them
    drafted: int = 0  # how many of the tokens, after a first one, are a draft
    chained: bool = False  # the input is the one token that the lane sampled in the last step

    @property
    def drafts_on_device(self) -> bool:
        """Whether the draft is all `FROM_HEAD`. The caller then learns only how much was right.

        Such a row has no masks, and saves the wait for `Engine.draft`, whose room it needs.
        """
        return self.drafted > 0 and self.tokens[-1] == FROM_HEAD

    def agrees(self, index: int, token: int) -> bool:
        """Whether sample number `index` matches a known draft, so that another sample is due."""
        return index < self.drafted and token == self.tokens[index + 1]


class Sample(NamedTuple):
    """Logprobs and logits are the model's own, before any sampling setting."""

    token: int
    logprob: float | None = None
    alternatives: Sequence[tuple[int, float]] = ()
    logits: Sequence[float] = ()


class BasicEngine(Protocol):
    """What every engine does. Only the device thread, which made the engine, may call it.

    Calls take effect in the order they are made, even while the device is behind. From `launch`
    until `sample`, or until `commit` if the step has drafts, the step's own lanes and sequences
    may not be changed or checkpointed. After any exception but `CacheFullError`, only `reset` and
    `close` may be called.
    """

    def warm_up(self) -> None:
        """Do once, on an empty cache, whatever would make a first request slow."""

    def open(self, source: int | None, length: int, capacity: int) -> int:
        """A new sequence with the first `length` tokens of `source` and room for `capacity`."""

    def cost_of_open(
        self, source: int | None, length: int, capacity: int, beside: Sequence[int]
    ) -> int:
        """What `used_bytes` would be after that `open`, with only the sequences `beside` left.

        It changes nothing. Memory that they share with each other or the new one counts once.
        """

    def reserve(self, sequence: int, capacity: int) -> None:
        """Make room for the sequence to grow to `capacity` tokens."""

    def trim(self, sequence: int, length: int) -> None:
        """Keep the first `length` tokens. The sequence needs `reserve` before it grows again."""

    def checkpoint(self, lane: int) -> int:
        """Freeze a copy of the part of the lane's state that cannot be rewound."""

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
        """Point a lane at the end of a sequence, with the checkpoint that was saved there.

        `prompt` and `reply` (not empty after a preemption) feed the penalties and the noise.
        """

    def launch(self, rows: Sequence[Row]) -> None:
        """Queue the forward pass that appends each row's tokens, within the room reserved.

        Rows may be chained only under `Limits.lookahead`, and only to the step just before. That
        step had no drafts, sampled one token in each of these lanes, and has not been read yet.
        """

    def sample(self, masks: Masks, dropped: Set[int]) -> None:
        """Queue the sampling of the step just launched. A lane with no masks is unconstrained.

        A drafted row samples after each of its tokens, up to the first sample that differs from
        the draft. A sample's noise does not depend on the draft, so neither does the reply.

        `dropped` names lanes whose chained rows are void. Their sequence, state and sampler stay
        as they were before `launch`.
        """

    def result(self) -> dict[int, list[Sample]]:
        """Wait for the oldest step that has not been read. Returns each sampling lane's tokens."""

    def used_bytes(self) -> int:
        """What sequences and checkpoints take of the budget."""

    def return_memory(self) -> None:
        """Hand the system what trims and releases have freed, if the cache is not preallocated."""

    def reset(self) -> None:
        """Forget every sequence, checkpoint, lane and unread step."""

    def close(self) -> None:
        """Free the weights and the cache, even while something still refers to this object."""


class ExportingEngine(BasicEngine, Protocol):
    """What the disk cache needs. Either engine restores an export, unless the model is generic."""

    def export_kv(self, sequence: int, tokens: range) -> Arrays:
        """A copy of these tokens of a sequence."""

    def export_checkpoint(self, checkpoint: int) -> Arrays:
        """A copy of a checkpoint."""

    def restore_kv(self, lane: int, arrays: Arrays, tokens: range) -> None:
        """Append these tokens of an export, counted from its start, to the lane's sequence."""

    def restore_checkpoint(self, lane: int, arrays: Arrays) -> None:
        """Give the lane an exported checkpoint, once its sequence ends where that was taken."""


class Engine(ExportingEngine, Protocol):
    """All the optional features. Start-up turns off those that an engine does not declare."""

    def commit(self, kept: Mapping[int, int]) -> None:
        """Keep so many of each drafted lane's tokens. It comes before the next `launch`.

        Nothing is rewound: the state advances over those tokens, from where it was before the step.
        With an MTP head, a lane keeps no more tokens than it sampled.
        """

    def draft(self, pending: Mapping[int, int]) -> dict[int, list[int]]:
        """The MTP head's draft for each lane, to follow the token that it has yet to consume.

        It has `Limits.head_draft` tokens, and the lane's sequence needs room for as many.
        """

    def slide(self, source: int, ranges: Sequence[range], capacity: int) -> int:
        """A new sequence of these ranges of `source`, with the keys rotated to their new places."""


def run_step(
    engine: BasicEngine, rows: Sequence[Row], masks: Masks | None = None
) -> list[list[Sample]]:
    """One whole step, with nothing to overlap it. Returns the samples in row order."""
    engine.launch(rows)
    engine.sample(masks or {}, frozenset())
    samples = engine.result()
    return [samples.get(row.lane, []) for row in rows]
