"""Which runs go into the next step, and with how many tokens each."""

from collections.abc import Iterable

from ..model.sizing import Limits
from .lengths import reusable_length
from .run import Run

# One step in this many prefills the oldest request first, which shorter ones could starve.
_FAIR_STEP = 4


class Batcher:
    """Chunked prefill: each step has every decode, and one chunk's worth of prompt tokens.

    Only the device thread uses it.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._step = 1

    def next_batch(self, runs: list[Run]) -> dict[Run, int]:
        """How many tokens each chosen run consumes. `runs` are in the order of their admission."""
        if self._step % _FAIR_STEP:  # a short turn goes before a long one
            runs = sorted(runs, key=lambda run: run.pending)
        batch = {}
        budget = self._limits.chunk
        for run in runs:
            if run.pending == 1:
                batch[run] = 1
            elif size := self._chunk_size(run, budget):
                batch[run] = size
                budget -= size
        # Rounding depends on a step's shape, so for the same bits the rows take turns alone.
        if self._limits.deterministic and batch:
            run = min(batch, key=lambda run: run.last_step)
            return {run: batch[run]}
        return batch

    def note_launch(self, runs: Iterable[Run]) -> None:
        for run in runs:
            run.last_step = self._step
        self._step += 1

    def _chunk_size(self, run: Run, budget: int) -> int:
        size = min(run.pending, reusable_length(self._limits, budget))
        if self._limits.has_checkpoints:  # a checkpoint can be taken only where a chunk ends
            for position in run.job.prompt.marks:
                if position > run.position:
                    size = min(size, position - run.position)
        return size
