"""Idle jobs, which compute what a conversation's next turn is likely to need."""

from collections import deque
from contextlib import suppress
from typing import NamedTuple

from ..errors import RequestError
from ..history.turn import Turn
from .job import MOST_IDLE_JOBS, Job, Purpose


class _Anticipated(NamedTuple):
    job: Job
    key: bytes  # of the last link of the request that it followed


class Anticipator:
    """It renders, so one background thread uses it."""

    def __init__(self) -> None:
        self._recent: deque[_Anticipated] = deque(maxlen=MOST_IDLE_JOBS)

    def jobs_after(self, turn: Turn) -> list[Job]:
        """The idle jobs that follow a finished turn. Those of its earlier turns are cancelled."""
        planner = turn.planner
        chat = turn.plan.chat
        if not chat or not turn.reply:
            return []
        jobs = []
        with suppress(RequestError):  # the turn that needs this rendering will say so
            prompt = planner.prepared_cut(turn.plan, chat, len(turn.context))
            if prompt:
                jobs.append(Job(prompt, purpose=Purpose.PREPARED_CUT))
            prompt = planner.expected_transcript(turn.plan, chat, turn.reply, turn.context)
            if prompt:
                jobs.append(Job(prompt, purpose=Purpose.EXPECTED_TRANSCRIPT))
        jobs = [job for job in jobs if len(job.prompt.tokens) < planner.limits.ctx]
        keys = {link.key for link in chat.links}
        for earlier in self._recent:
            if earlier.key in keys:
                earlier.job.cancelled = True
        self._recent.extend(_Anticipated(job, chat.links[-1].key) for job in jobs)
        return jobs
