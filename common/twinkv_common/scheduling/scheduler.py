"""Continuous batching with chunked prefill. Only the thread that owns the device calls this."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, takewhile

from ..cache.archive import Archive, LostPieceError, Reading, save, saved_pieces
from ..cache.tree import Lease, Mark, Match, Node, PrefixTree, common_prefix
from ..engine import CacheFullError, Engine, Row, Sample, Sampling, run_step
from ..model.sizing import Limits
from .job import IDLE_JOBS, Finish, Job, Prompt
from .speculation import Drafter

# Agents ask for 32k-token replies and use 200, so room is reserved a little at a time.
_REPLY_MARGIN = 128
# Fewer shared tokens than this are worth neither a wait nor a checkpoint.
_WORTH_SHARING = 16
# One step in this many prefills the oldest request first, which shorter ones could starve.
_FAIR_STEP = 4
_GUESS_SHARE = 4


@dataclass(eq=False)
class _Run:
    job: Job
    lane: int
    lease: Lease
    tokens: list[int]  # the prompt and the reply so far
    position: int  # how many of them the lane has consumed
    capacity: int
    drafter: Drafter
    reading: Reading | None = None  # while its state comes from the archive
    restored: int = 0  # how far that has come
    restored_end: int = 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.position


class Scheduler:
    def __init__(self, engine: Engine, limits: Limits, archive: Archive | None = None) -> None:
        self._engine, self._archive = engine, archive
        self._limits = limits
        self._waiting: deque[Job] = deque()
        self._idle: deque[Job] = deque(maxlen=IDLE_JOBS)
        self._running: list[_Run] = []  # oldest first
        self._steps = count(1)
        self.tree = PrefixTree(engine, limits.checkpoint_tokens)
        self.tree.before_eviction = self._save_at_once
        self.epoch = 0  # engine failures so far

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running or self._idle)

    def submit(self, job: Job) -> None:
        """Queue a job whose prompt is not empty and is shorter than the context."""
        (self._idle if job.idle else self._waiting).append(job)

    def tick(self) -> None:
        """Run one engine step. If this raises, call `recover`."""
        for job in [job for job in self._waiting if job.cancelled]:
            self._waiting.remove(job)
            job.listener.finished(Finish.CANCELLED)
        for run in list(self._running):
            if run.job.cancelled:
                self._finish(run, Finish.CANCELLED)
            elif run.job.idle and self._waiting:
                self._pause(run)
        while self._idle and not self._waiting and not self._running:
            if not (job := self._idle.popleft()).cancelled:
                self._waiting.append(job)
        self._grow()
        self._admit()
        for run in [run for run in self._running if run.reading]:
            self._restore(run, wait=all(other.reading for other in self._running))
        # Rounding depends on a step's shape, so for the same bits each row goes alone.
        runs = self._chunks()
        for batch in [[run] for run in runs] if self._limits.deterministic else [runs]:
            if batch:
                self._step(batch)

    def saving(self) -> Iterator[None]:
        """Each step hands the archive one piece. Drop the rest before the next `tick`."""
        for space, node in self.tree.unsaved():
            assert self._archive
            yield from save(self._engine, self._archive, space, node, urgent=False)

    def wind_down(self) -> None:
        """Fail the running jobs, but keep what they have computed."""
        for run in list(self._running):
            self._finish(run, Finish.FAILED)

    def recover(self) -> None:
        """After a failure no state can be trusted: fail what was running, and drop the cache."""
        self.epoch += 1
        self.tree.clear()
        while self._running:
            if (run := self._running.pop()).reading:
                run.reading.close()
            run.job.listener.finished(Finish.FAILED)
        self._engine.reset()
        # An engine that cannot compute one token is gone, and this raises.
        sequence = self._engine.open(None, 0, 1)
        self._engine.start(0, sequence, None, Sampling(), [0], [])
        run_step(self._engine, [Row(0, [0], True)])
        self._engine.release(sequence)

    def fail_all(self) -> None:
        """End every job, for good: the scheduler is of no use afterwards."""
        for job in [*(run.job for run in self._running), *self._waiting]:
            job.listener.finished(Finish.FAILED)

    def _save_at_once(self, space: str, node: Node) -> None:
        assert self._archive
        deque(save(self._engine, self._archive, space, node, urgent=True), maxlen=0)

    def _admit(self) -> None:
        for job in list(self._waiting):
            if len(self._running) == self._limits.lanes:
                return
            prompt, tokens = job.prompt, job.prompt.tokens + job.reply
            try:
                if slide := prompt.slide:
                    prompt.slide = None
                    room = self._room_for(job, len(tokens))
                    fits = len(slide.tokens) + room <= self._limits.cache_tokens
                    prompt.slide_failed = not (fits and self.tree.slide(slide, prompt.space, room))
                match = Match(*map(self._reusable, self.tree.match(prompt.space, tokens)))
                if self._prefix_is_coming(prompt.space, tokens, match):
                    continue
                if not self._start(job, tokens, match):
                    return  # no overtaking, or a large request would starve
            except Exception:
                self._waiting.remove(job)
                job.listener.finished(Finish.FAILED)
                raise
            self._waiting.remove(job)

    def _reusable(self, length: int) -> int:
        """For the same bits, only whole chunks at fixed offsets are ever reused."""
        return length - length % self._limits.chunk if self._limits.deterministic else length

    def _prefix_is_coming(self, space: str, tokens: list[int], match: Match) -> bool:
        for run in self._running:
            prompt = run.job.prompt
            if prompt.space == space and run.position < len(prompt.tokens):
                shared = self._reusable(min(common_prefix(prompt.tokens, tokens), len(tokens) - 1))
                worth_it = shared in prompt.marks or shared - match.resumable >= _WORTH_SHARING
                if shared > run.position and worth_it:
                    prompt.marks[shared] = Mark.SHARED
                    return True
        return False

    def _start(self, job: Job, tokens: list[int], match: Match) -> bool:
        prompt, capacity = job.prompt, self._room_for(job, len(tokens))
        # Evicting is in vain when the running requests leave too little.
        needed = capacity + sum(run.capacity for run in self._running)
        evict = needed <= self._limits.cache_tokens
        # A guess may push out only what is long cold, which a tight cache does not hold.
        humble = (
            job.idle and not prompt.lasting and _GUESS_SHARE * needed > self._limits.cache_tokens
        )
        evict &= not humble
        # Before any evictions, which may need room in the archive.
        reading, end = self._find_saved(prompt, tokens, match.resumable) if evict else (None, 0)
        lease = self.tree.lease(prompt.space, tokens[: match.resumable], capacity, evict)
        if not lease:
            if reading:
                reading.close()
            if humble:
                return True  # it is dropped
            if not self._running:
                raise CacheFullError(f"an empty cache has no room for {capacity} tokens")
            return False
        lease.humble = humble
        if not evict:
            reading, end = self._find_saved(prompt, tokens, match.resumable)
        lane = min(set(range(self._limits.lanes)) - {run.lane for run in self._running})
        saved = lease.node.checkpoint.handle if lease.node.checkpoint else None
        self._engine.start(lane, lease.sequence, saved, job.sampling, prompt.tokens, job.reply)
        prompt.marks = {self._reusable(at): mark for at, mark in prompt.marks.items()}
        if match.shared - match.resumable >= _WORTH_SHARING:
            prompt.marks[match.shared] = Mark.SHARED
        at, drafter = match.resumable, Drafter(self._limits)
        self._running.append(
            _Run(job, lane, lease, tokens, at, capacity, drafter, reading, at, end)
        )
        if not reading:
            _resumes(job, match)
        return True

    def _find_saved(self, prompt: Prompt, tokens: list[int], at: int) -> tuple[Reading | None, int]:
        limit = self._reusable(len(tokens) - 1)
        if self._archive and not prompt.slid and limit > at:
            shelf = self._archive.shelf(prompt.space, tokens)
            pieces = saved_pieces(shelf, at, limit, self._limits.recurrent)
            if pieces and (end := self._reusable(pieces[-1].end)) > at:
                return shelf.read([p for p in pieces if p.start < end or p.kind != "kv"]), end
        return None, at

    def _restore(self, run: _Run, wait: bool) -> None:
        """One piece in a tick, so that other replies keep flowing."""
        assert run.reading
        try:
            if not (found := run.reading.next(wait)):
                return
        except LostPieceError:
            self._pause(run)  # when it starts again, it finds what is left
            return
        piece, arrays = found
        # Pieces may overlap, and a hybrid's last may run past its checkpoint.
        start, run.restored = run.restored, min(piece.end, run.restored_end)
        if piece.kind == "kv":
            tokens = range(start - piece.start, run.restored - piece.start)
            self._engine.restore_kv(run.lane, arrays, tokens)
        else:
            self._engine.restore_checkpoint(run.lane, arrays)
        if self._limits.recurrent and piece.kind == "kv":
            return  # of no use until the checkpoint has come
        run.job.restored += run.restored - run.position
        run.position = run.restored
        self.tree.advance(run.lease, run.tokens[: run.position])
        if self._limits.recurrent:
            mark = Mark.SHARED if piece.kind == "shared" else Mark.REPLY
            self.tree.checkpoint(run.lease, run.lane, mark)
        if run.position == run.restored_end:
            run.reading.close()
            run.reading = None
            _resumes(run.job, Match(run.position, run.position))

    def _room_for(self, job: Job, length: int) -> int:
        most = min(len(job.prompt.tokens) + job.max_tokens, self._limits.ctx)
        # A reply that paused would be computed again in other shapes, with other rounding.
        return most if self._limits.deterministic else min(length + _REPLY_MARGIN, most)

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
        (self._idle if run.job.idle else self._waiting).appendleft(run.job)
        run.job.computed = max(run.position, run.job.computed * bool(run.reading))
        self._park(run, run.position)

    def _chunks(self) -> list[tuple[_Run, int]]:
        """Every decode, and one chunk of prefill. A short turn goes before a long one."""
        chunks = []
        budget = self._limits.chunk
        fair = next(self._steps) % _FAIR_STEP == 0
        ready = [run for run in self._running if not run.reading]
        for run in sorted(ready, key=lambda run: 0 if fair else run.pending):
            size = 1 if run.pending == 1 else min(run.pending, self._reusable(budget))
            if self._limits.recurrent:
                size = min(
                    [size, *(at - run.position for at in run.job.prompt.marks if at > run.position)]
                )
            if size:
                budget -= 0 if run.pending == 1 else size
                chunks.append((run, size))
        return chunks

    def _step(self, batch: list[tuple[_Run, int]]) -> None:
        drafts, rows = self._drafts([run for run, _ in batch]), []
        all_masks = {}
        for run, size in batch:
            tokens = run.tokens[run.position : run.position + size]
            draft, last = drafts.get(run.lane, []), size == run.pending
            if masks := (run.job.listener.masks(draft) if last else ()):
                draft = draft[: len(masks) - 1]
            rows.append(Row(run.lane, tokens + draft, last, len(draft)))
            if masks:
                all_masks[run.lane] = masks
        results = zip(
            (run for run, _ in batch), rows, run_step(self._engine, rows, all_masks), strict=True
        )
        ends, kept = [], {}
        for run, row, samples in results:
            before = run.position
            ends.append((run, self._absorb(run, row, samples)))
            if row.drafted:
                kept[run.lane] = run.position - before
        if kept:
            self._engine.commit(kept)
        for run, finish in ends:
            self._publish(run)
            if finish:
                self._finish(run, finish)
            elif len(run.tokens) >= self._limits.ctx:
                self._shift(run)

    def _drafts(self, runs: list[_Run]) -> dict[int, list[int]]:
        most = self._limits.draft
        runs = [
            r
            for r in runs
            if r.drafter.ready
            and r.pending == 1
            and r.job.reply
            and len(r.tokens) + most < r.capacity
        ]
        if runs and self._limits.drafts_from_head:
            drafts = self._engine.draft({run.lane: run.tokens[-1] for run in runs})
        else:
            drafts = {run.lane: run.drafter.from_context(run.tokens) for run in runs}
        return {run.lane: _until_stop(drafts[run.lane], run.job) for run in runs}

    def _absorb(self, run: _Run, row: Row, samples: list[Sample]) -> Finish | None:
        job, finish, taken = run.job, None, 0
        run.position += len(row.tokens) - row.drafted
        if not job.reply:
            job.listener.prefilled(run.position, len(job.prompt.tokens))
        for sample in samples:
            taken += 1
            job.reply.append(sample.token)
            run.tokens.append(sample.token)
            if sample.token in job.stop_tokens:
                finish = Finish.END_OF_TURN
            elif not job.listener.sampled(sample):
                finish = Finish.STOPPED
            elif len(job.reply) >= job.max_tokens:
                finish = Finish.LENGTH
            if finish:
                break
        accepted = max(taken - 1, 0)  # each sample but the last is a drafted token, consumed
        run.position += accepted
        run.drafter.observe(row.drafted, accepted)
        job.drafted += row.drafted
        job.accepted += accepted
        return finish

    def _publish(self, run: _Run) -> None:
        prompt = run.job.prompt
        if run.position <= len(prompt.tokens):
            self.tree.advance(run.lease, run.tokens[: self._reusable(run.position)])
            if self._limits.recurrent and run.position in prompt.marks:
                self.tree.checkpoint(run.lease, run.lane, prompt.marks[run.position])

    def _shift(self, run: _Run) -> None:
        """The reply has filled the context. It queues again behind a shorter prompt, or ends."""
        job = run.job
        if not (prompt := job.listener.shifted()):
            self._finish(run, Finish.LENGTH)
            return
        self._park(run, run.position)
        self._running.remove(run)
        job.prompt, job.computed = prompt, len(prompt.tokens) + len(job.reply) - 1
        self._waiting.appendleft(job)

    def _finish(self, run: _Run, finish: Finish) -> None:
        kept = run.job.listener.finished(finish)  # if this raises, `recover` fails the job
        self._running.remove(run)
        whole = finish not in (Finish.CANCELLED, Finish.FAILED)
        self._park(run, min(run.position, len(run.job.prompt.tokens) + kept), whole)

    def _park(self, run: _Run, length: int, whole: bool = False) -> None:
        """Leave the first `length` tokens of a run in the cache."""
        if run.reading:
            run.reading.close()
        if not self._limits.deterministic:  # else just the chunks that it published
            self.tree.advance(run.lease, run.tokens[:length])
        # A state that ran past the reply, as it does at a stop string, is of no use.
        if self._limits.recurrent and run.lease.node.end == run.position:
            self._engine.trim(run.lease.sequence, run.position)
            self.tree.checkpoint(run.lease, run.lane, Mark.REPLY)
        prompt = run.job.prompt
        # Slid KV is approximate, a prepared cut may never come, and a retry lacks a cut-off reply.
        is_saved = self._archive and not prompt.slid and not (run.job.idle and prompt.lasting)
        up_to = length if whole else len(prompt.tokens) - 1
        self.tree.close(run.lease, prompt.lasting, up_to if is_saved else 0, whole)


def _resumes(job: Job, match: Match) -> None:
    job.match = job.match or match
    job.recomputed += max(job.computed - match.resumable, 0)


def _until_stop(draft: list[int], job: Job) -> list[int]:
    return list(takewhile(lambda token: token not in job.stop_tokens, draft))
