"""The real scheduler, tree and disk tier over an engine that only counts, for replaying traces.

The model is a hybrid with the costs of Qwen3.5-27B. A trace does not say what a reply was, so each
request samples one token, and the reply counts as part of the next prompt.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence, Set
from pathlib import Path
from typing import cast

import numpy as np

from bench.traffic import Arrival
from tests.support.fake_memory import FakeMemory
from twinkv_common.cache.eviction import EvictionQueue, Rank, rank_by_role
from twinkv_common.cache.nodes import Node
from twinkv_common.cache.prompt import Mark, Prompt
from twinkv_common.engine import Arrays, Engine, Masks, Row, Sample
from twinkv_common.model.sizing import Limits
from twinkv_common.scheduling.job import Job
from twinkv_common.scheduling.scheduler import Scheduler
from twinkv_server.disk.folder import Folder
from twinkv_server.disk.states import States

CHECKPOINT_TOKENS = 2349
_CHUNK_TOKENS = 2048
_PAGE_TOKENS = 64
_TOKEN_BYTES = 256  # on disk: far below the model's, but enough to outweigh a file's header

Ranking = Callable[[Node], Rank]


class CountingEngine:
    """It has memory and no contents."""

    def __init__(self, limits: Limits, page: int) -> None:
        self.computed = 0
        self.memory = FakeMemory(limits.cache_bytes, page)
        self.open = self.memory.open
        self.cost_of_open = self.memory.cost_of_open
        self.trim = self.memory.trim
        self.release = self.memory.release
        self._checkpoint_tokens = limits.checkpoint_tokens
        self._unread: deque[dict[int, list[Sample]]] = deque()

    def reserve(self, sequence: int, capacity: int) -> None:
        self.memory.reserve(sequence, 0, capacity)  # a copy of one partial page is not modelled

    def checkpoint(self, lane: int) -> int:
        return int(self.memory.open(None, 0, self._checkpoint_tokens))

    def used_bytes(self) -> int:
        return int(self.memory.used)

    def start(self, *arguments: object) -> None:
        pass

    def launch(self, rows: Sequence[Row]) -> None:
        self.computed += sum(len(row.tokens) for row in rows)
        self._unread.append({row.lane: [Sample(0)] for row in rows if row.sample})

    def sample(self, masks: Masks, dropped: Set[int]) -> None:
        pass

    def result(self) -> dict[int, list[Sample]]:
        return self._unread.popleft()

    def export_kv(self, sequence: int, tokens: range) -> Arrays:
        return {"kv": np.zeros(len(tokens) * _TOKEN_BYTES, np.uint8)}

    def export_checkpoint(self, checkpoint: int) -> Arrays:
        return {"matrix": np.zeros(self._checkpoint_tokens * _TOKEN_BYTES, np.uint8)}

    def restore_kv(self, lane: int, arrays: Arrays, tokens: range) -> None:
        pass

    def restore_checkpoint(self, lane: int, arrays: Arrays) -> None:
        pass


def disk_tier(root: Path, quota_tokens: int, scale: int) -> States:
    """A disk cache with no limit on its write rate, for a replica of this scale."""
    folder = Folder(root, "replay", {}, quota_tokens // scale * _TOKEN_BYTES, hourly_bytes=1 << 60)
    return States(folder, _TOKEN_BYTES, round(CHECKPOINT_TOKENS / scale) * _TOKEN_BYTES)


class Replica:
    """With a `scale`, one of its tokens stands for that many, which makes a replay quicker."""

    def __init__(
        self,
        cache_tokens: int,
        *,
        scale: int = 1,
        disk: States | None = None,
        rank: Ranking = rank_by_role,
    ) -> None:
        self._scale = scale
        self._disk = disk
        limits = Limits(
            ctx=cache_tokens // scale,
            lanes=1,
            chunk=_CHUNK_TOKENS // scale,
            dtype="bfloat16",
            cache_bytes=cache_tokens // scale,
            cache_tokens=cache_tokens // scale,
            checkpoint_tokens=round(CHECKPOINT_TOKENS / scale),
        )
        self.engine = CountingEngine(limits, page=max(_PAGE_TOKENS // scale, 1))
        self.scheduler = Scheduler(cast(Engine, self.engine), limits, disk)
        self.scheduler.tree.queue = EvictionQueue(rank)

    def serve(self, arrival: Arrival) -> int:
        """Returns the tokens computed."""
        request = arrival.request
        block = max(arrival.block_tokens // self._scale, 1)
        tokens = np.repeat(request.blocks, block).tolist()
        # These are the planner's marks. A prompt's unstable tail lies within its last block.
        marks = {len(tokens) - block: Mark.PROMPT}
        if request.head_blocks < len(request.blocks):
            marks[request.head_blocks * block] = Mark.SHARED
        job = Job(Prompt(tokens, marks, space=arrival.tenant))
        if self._disk:
            self._disk.refresh(arrival.tenant, tokens)
        before = self.engine.computed
        self.scheduler.submit(job)
        while self.scheduler.busy:
            self.scheduler.tick()
        self.scheduler.take_events()
        self._wait_for_disk()
        return (self.engine.computed - before) * arrival.block_tokens // block

    def save_while_idle(self) -> None:
        for _ in self.scheduler.saving():
            pass
        self._wait_for_disk()

    def _wait_for_disk(self) -> None:
        if self._disk:
            written = threading.Event()
            self._disk.folder.later(written.set)
            written.wait()
