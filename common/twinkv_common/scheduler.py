"""Continuous batching with chunked prefill. Only the thread that owns the device calls this."""

from collections import deque
from collections.abc import Set
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from typing import Protocol

from .engine import CacheFullError, Engine, Row, Sample, Sampling
from .sizing import Limits
from .tree import Lease, Mark, Match, PrefixTree, common_prefix

# Agents ask for 32k-token replies and use 200, so room is reserved a little at a time.
_REPLY_MARGIN = 128
# Fewer shared tokens than this are worth neither a wait nor a checkpoint.
_WORTH_SHARING = 16
# One step in this many prefills the oldest request first, which shorter ones could starve.
_FAIR_STEP = 4


class Finish(Enum):
    END_OF_TURN = auto()  # the last token sampled is a stop token
    STOPPED = auto()  # by the listener
    LENGTH = auto()
    CANCELLED = auto()
    FAILED = auto()


class Listener(Protocol):
    def prefilled(self, done: int, total: int) -> None: ...

    def mask(self) -> bytes | None:
        """Which tokens may come next, as in `Row`."""

    def sampled(self, sample: Sample) -> bool:
        """Take a token that is no stop token, and say whether to go on."""

    def finished(self, finish: Finish) -> int:
        """Called once. Returns how many of the sampled tokens belong to the reply."""


@dataclass(eq=False)
class Job:
    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    listener: Listener
    stop_tokens: Set[int] = frozenset()
    marks: dict[int, Mark] = field(default_factory=dict)  # where to checkpoint
    tenant: str = ""
    lasting: bool = True  # False for a short one-off, whose state goes first
    cancelled: bool = False  # any thread may set this
    # The scheduler writes the rest.
    reply: list[int] = field(default_factory=list)
    match: Match | None = None  # what the cache offered when the job first ran
    computed: int = 0  # how far it had come when it last paused
    recomputed: int = 0  # tokens whose state was lost during pauses


@dataclass(eq=False)
class _Run:
    job: Job
    lane: int
    lease: Lease
    tokens: list[int]  # the prompt and the reply so far
    position: int  # how many of them the lane has consumed
    capacity: int

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.position


class Scheduler:
    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine = engine
        self._limits = limits
        self._waiting: deque[Job] = deque()
        self._running: list[_Run] = []  # oldest first
        self._steps = count(1)
        self.tree = PrefixTree(engine, limits.checkpoint_tokens)
        self.epoch = 0  # engine failures so far

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, job: Job) -> None:
        """Queue a job whose prompt is not empty and is shorter than the context."""
        self._waiting.append(job)

    def tick(self) -> None:
        """Run one engine step. If this raises, call `recover`."""
        for job in [job for job in self._waiting if job.cancelled]:
            self._waiting.remove(job)
            job.listener.finished(Finish.CANCELLED)
        for run in [run for run in self._running if run.job.cancelled]:
            self._finish(run, Finish.CANCELLED)
        self._grow()
        self._admit()
        if batch := self._batch():
            samples = self._engine.step([row for _, row in batch])
            for (run, row), sample in zip(batch, samples, strict=True):
                self._absorb(run, row, sample)

    def recover(self) -> None:
        """After a failure no state can be trusted: fail what was running, and drop the cache."""
        self.epoch += 1
        self.tree.clear()
        while self._running:
            self._running.pop().job.listener.finished(Finish.FAILED)
        self._engine.reset()
        # An engine that cannot compute one token is gone, and this raises.
        sequence = self._engine.open(None, 0, 1)
        self._engine.start(0, sequence, None, Sampling(), [0], [])
        self._engine.step([Row(0, [0], True)])
        self._engine.release(sequence)

    def fail_all(self) -> None:
        """End every job, for good: the scheduler is of no use afterwards."""
        for job in [*(run.job for run in self._running), *self._waiting]:
            job.listener.finished(Finish.FAILED)

    def _admit(self) -> None:
        for job in list(self._waiting):
            if len(self._running) == self._limits.lanes:
                return
            tokens = job.prompt + job.reply
            match = self.tree.match(job.tenant, tokens)
            if self._prefix_is_coming(job.tenant, tokens, match):
                continue
            try:
                if not self._start(job, tokens, match):
                    return  # no overtaking, or a large request would starve
            except Exception:
                self._waiting.remove(job)
                job.listener.finished(Finish.FAILED)
                raise
            self._waiting.remove(job)

    def _prefix_is_coming(self, tenant: str, tokens: list[int], match: Match) -> bool:
        for run in self._running:
            if run.job.tenant == tenant and not run.job.reply:
                shared = min(common_prefix(run.tokens, tokens), len(tokens) - 1)
                worth_it = shared in run.job.marks or shared - match.resumable >= _WORTH_SHARING
                if shared > run.position and worth_it:
                    run.job.marks[shared] = Mark.SHARED
                    return True
        return False

    def _start(self, job: Job, tokens: list[int], match: Match) -> bool:
        capacity = self._room_for(job, len(tokens))
        # Evicting is in vain when the running requests leave too little.
        needed = capacity + sum(run.capacity for run in self._running)
        evict = needed <= self._limits.cache_tokens
        lease = self.tree.lease(job.tenant, tokens[: match.resumable], capacity, evict)
        if not lease:
            if not self._running:
                raise CacheFullError(f"an empty cache has no room for {capacity} tokens")
            return False
        lane = min(set(range(self._limits.lanes)) - {run.lane for run in self._running})
        saved = lease.node.checkpoint
        self._engine.start(
            lane,
            lease.sequence,
            saved.handle if saved else None,
            job.sampling,
            job.prompt,
            job.reply,
        )
        if match.shared - match.resumable >= _WORTH_SHARING:
            job.marks[match.shared] = Mark.SHARED
        job.match = job.match or match
        job.recomputed += max(job.computed - match.resumable, 0)
        self._running.append(_Run(job, lane, lease, tokens, match.resumable, capacity))
        return True

    def _room_for(self, job: Job, length: int) -> int:
        return min(length + _REPLY_MARGIN, len(job.prompt) + job.max_tokens, self._limits.ctx)

    def _grow(self) -> None:
        """Reserve more for the replies that have used their margin. The newest yield first."""
        for run in list(self._running):
            while run in self._running and len(run.tokens) > run.capacity:
                capacity = self._room_for(run.job, len(run.tokens))
                if self.tree.grow(run.lease, capacity):
                    run.capacity = capacity
                else:
                    self._pause(self._running[-1])

    def _pause(self, run: _Run) -> None:
        self._running.remove(run)
        self._waiting.appendleft(run.job)
        run.job.computed = run.position
        self._park(run, run.position)

    def _batch(self) -> list[tuple[_Run, Row]]:
        """Every decode, and one chunk of prefill. A short turn goes before a long one."""
        batch = []
        budget = self._limits.chunk
        fair = next(self._steps) % _FAIR_STEP == 0
        for run in sorted(self._running, key=lambda run: 0 if fair else run.pending):
            end = run.position + (1 if run.pending == 1 else min(run.pending, budget))
            if self._limits.recurrent:
                end = min([end, *(mark for mark in run.job.marks if mark > run.position)])
            if end > run.position:
                budget -= 0 if run.pending == 1 else end - run.position
                last = end == len(run.tokens)
                mask = run.job.listener.mask() if last else None
                row = Row(run.lane, run.tokens[run.position : end], last, mask)
                batch.append((run, row))
        return batch

    def _absorb(self, run: _Run, row: Row, sample: Sample | None) -> None:
        job = run.job
        run.position += len(row.tokens)
        if not job.reply:
            self.tree.advance(run.lease, run.tokens[: run.position])
            if self._limits.recurrent and run.position in job.marks:
                self.tree.checkpoint(run.lease, run.lane, job.marks[run.position])
            job.listener.prefilled(run.position, len(job.prompt))
        if sample is None:
            return
        job.reply.append(sample.token)
        run.tokens.append(sample.token)
        if sample.token in job.stop_tokens:
            self._finish(run, Finish.END_OF_TURN)
        elif not job.listener.sampled(sample):
            self._finish(run, Finish.STOPPED)
        elif len(job.reply) >= job.max_tokens or len(run.tokens) >= self._limits.ctx:
            self._finish(run, Finish.LENGTH)

    def _finish(self, run: _Run, finish: Finish) -> None:
        self._running.remove(run)
        kept = run.job.listener.finished(finish)
        self._park(run, min(run.position, len(run.job.prompt) + kept))

    def _park(self, run: _Run, length: int) -> None:
        """Leave the first `length` tokens of a run in the cache."""
        self.tree.advance(run.lease, run.tokens[:length])
        # A state that ran past the reply, as it does at a stop string, is of no use.
        if self._limits.recurrent and run.lease.node.end == run.position:
            self._engine.trim(run.lease.sequence, run.position)
            self.tree.checkpoint(run.lease, run.lane, Mark.REPLY)
        self.tree.close(run.lease, run.job.lasting)
