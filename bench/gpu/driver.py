"""Runs one kind of step again and again, as the scheduler would."""

import random
import time

from twinkv_common.engine import Row, run_step
from twinkv_common.model.sizing import Limits
from twinkv_common.model.spec import ModelSpec
from twinkv_jax.engine import JaxEngine

from ..h100.steps import SAMPLING, Step

_REPLY_TOKENS = 256  # room for the steps of one run


class Driver:
    """A step's context is never computed, so its KV is whatever the pages held."""

    def __init__(self, spec: ModelSpec, limits: Limits) -> None:
        self._engine = JaxEngine([], spec, limits)
        self._limits = limits
        self._vocab = spec.vocab
        self._has_head = spec.mtp
        self._sequences: list[int] = []

    def holds(self, step: Step) -> bool:
        capacity = self._capacity(step)
        return capacity <= self._limits.ctx and step.rows * capacity <= self._limits.cache_tokens

    def prepare(self, step: Step) -> None:
        self._step = step
        while self._sequences:
            self._engine.release(self._sequences.pop())
        for lane in range(step.rows):
            self._sequences.append(self._engine.open(None, 0, step.context))
            self._engine.start(lane, self._sequences[lane], None, SAMPLING, [], [])

    def run(self, count: int) -> float:
        """Run so many of the prepared step, and return the seconds that each took."""
        run = {"decode": self._decode, "verify": self._verify, "prefill": self._prefill}
        self._rewind()
        began = time.perf_counter()
        run[self._step.kind](count)
        return (time.perf_counter() - began) / count

    def _decode(self, count: int) -> None:
        """Each step is launched before the last is read."""
        engine = self._engine
        lanes = range(self._step.rows)
        engine.launch([Row(lane, self._tokens(1), sample=True) for lane in lanes])
        engine.sample({}, frozenset())
        for _ in range(count - 1):
            engine.launch([Row(lane, (), sample=True, chained=True) for lane in lanes])
            engine.result()
            engine.sample({}, frozenset())
        engine.result()

    def _verify(self, count: int) -> None:
        """A draft, by the MTP head if there is one, and its check."""
        engine = self._engine
        pending = dict(enumerate(self._tokens(self._step.rows)))
        for _ in range(count):
            if self._has_head:
                drafts = engine.draft(pending)
            else:
                drafts = {lane: self._tokens(self._limits.head_draft) for lane in pending}
            rows = [
                Row(lane, [pending[lane], *draft], sample=True, drafted=len(draft))
                for lane, draft in drafts.items()
            ]
            samples = dict(zip((row.lane for row in rows), run_step(engine, rows), strict=True))
            engine.commit({lane: len(each) for lane, each in samples.items()})
            pending = {lane: each[-1].token for lane, each in samples.items()}

    def _prefill(self, count: int) -> None:
        for _ in range(count):
            run_step(self._engine, [Row(0, self._tokens(self._limits.chunk), sample=True)])
            self._rewind()

    def _rewind(self) -> None:
        for sequence in self._sequences:
            self._engine.trim(sequence, self._step.context)
            self._engine.reserve(sequence, self._capacity(self._step))

    def _capacity(self, step: Step) -> int:
        return step.context + (self._limits.chunk if step.kind == "prefill" else _REPLY_TOKENS)

    def _tokens(self, count: int) -> list[int]:
        return random.choices(range(self._vocab), k=count)
