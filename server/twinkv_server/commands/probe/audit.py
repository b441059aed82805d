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
    """Stands in front of an engine. Each shift shows as a request that starts again."""

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine, self._limits = engine, limits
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
            if samples := results.get(row.lane):
                lane = self._lanes[row.lane]
                if lane.suspect:
                    self._seen[tuple(lane.tokens)].append(_columns(samples[0]))
                lane.tokens += [sample.token for sample in samples]
                lane.suspect = len(samples) <= row.drafted
        return results

    def compare(self) -> None:
        """Call on the engine's thread, when it has served its last request."""
        engine, chunk = self._engine, self._limits.chunk
        fed: tuple[int, ...] = ()
        worst = 0.0
        # In this order most contexts extend the one before, and share its cold run.
        for tokens in sorted(self._seen):
            if not fed or tokens[: len(fed)] != fed:
                engine.reset()
                sequence, fed = engine.open(None, 0, self._limits.ctx), ()
                engine.start(0, sequence, None, Sampling(keep_logits=True), [], [])
            for at in range(len(fed), len(tokens), chunk):
                [samples] = run_step(
                    engine, [Row(0, tokens[at : at + chunk], at + chunk >= len(tokens))]
                )
            fed, cold = tokens, _columns(samples[0])
            for served in self._seen[tokens]:
                self.checked += 1
                errors = (abs(a - b) for a, b in zip(served, cold, strict=True))
                worst = max(worst, *(math.inf if math.isnan(e) else e for e in errors))
        self.worst = worst


def _columns(sample: Sample) -> "array[float]":
    return array("f", sample.logits[:: 1 + len(sample.logits) // _COLUMNS])
