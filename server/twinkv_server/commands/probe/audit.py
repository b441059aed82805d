"""Compares the logits that an engine serves with those of a cold run over the same tokens."""

import math
from array import array
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from twinkv_common.engine import Engine, Row, Sample, Sampling, run_step
from twinkv_common.model.sizing import Limits

_COLUMNS = 2048  # of each row of logits, evenly spread


@dataclass
class _Lane:
    tokens: list[int]  # what the scheduler believes the context to be
    suspect: bool = True  # the state was just restored, or a draft was just rejected


class Audit:
    """Stands in front of an engine. Each shift shows as a request that starts again.

    Only the device thread calls it.
    """

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine = engine
        self._limits = limits
        self._lanes: dict[int, _Lane] = {}
        self._seen: defaultdict[tuple[int, ...], list[array[float]]] = defaultdict(list)
        self._unread: deque[Sequence[Row]] = deque()
        self.checked = 0
        self.worst = math.inf  # until the comparison has run to its end

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def start(
        self,
        lane: int,
        sequence: int,
        checkpoint: int | None,
        settings: Sampling,
        prompt: Sequence[int],
        reply: Sequence[int],
    ) -> None:
        self._lanes[lane] = _Lane([*prompt, *reply])
        self._engine.start(
            lane, sequence, checkpoint, replace(settings, keep_logits=True), prompt, reply
        )

    def launch(self, rows: Sequence[Row]) -> None:
        self._unread.append(rows)
        self._engine.launch(rows)

    def result(self) -> dict[int, list[Sample]]:
        results = self._engine.result()
        for row in self._unread.popleft():
            samples = results.get(row.lane)
            if not samples:
                continue
            lane = self._lanes[row.lane]
            if lane.suspect:
                self._seen[tuple(lane.tokens)].append(_columns(samples[0]))
            lane.tokens += [sample.token for sample in samples]
            lane.suspect = len(samples) <= row.drafted
        return results

    def compare(self) -> None:
        """Call this when the engine has served its last request."""
        computed: tuple[int, ...] = ()
        worst = 0.0
        # In this order most contexts extend the one before, and share its cold run.
        for tokens in sorted(self._seen):
            if not computed or tokens[: len(computed)] != computed:
                self._start_cold()
                computed = ()
            cold = _columns(self._prefill(tokens[len(computed) :]))
            computed = tokens
            for served in self._seen[tokens]:
                self.checked += 1
                worst = max(worst, _largest_difference(served, cold))
        self.worst = worst

    def _start_cold(self) -> None:
        self._engine.reset()
        sequence = self._engine.open(None, 0, self._limits.ctx)
        self._engine.start(0, sequence, None, Sampling(keep_logits=True), [], [])

    def _prefill(self, tokens: tuple[int, ...]) -> Sample:
        chunk = self._limits.chunk
        for start in range(0, len(tokens), chunk):
            row = Row(0, tokens[start : start + chunk], sample=start + chunk >= len(tokens))
            [samples] = run_step(self._engine, [row])
        return samples[0]


def _largest_difference(served: Sequence[float], cold: Sequence[float]) -> float:
    differences = [abs(a - b) for a, b in zip(served, cold, strict=True)]
    if any(math.isnan(difference) for difference in differences):
        return math.inf
    return max(differences)


def _columns(sample: Sample) -> "array[float]":
    return array("f", sample.logits[:: 1 + len(sample.logits) // _COLUMNS])
