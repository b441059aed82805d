"""What the dashboard and `/metrics` show."""

import threading
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import prometheus_client as prometheus

from twinkv_common.history.plan import Report
from twinkv_common.scheduling.job import Job

_CONVERSATIONS, _TURNS = 50, 100  # the most that are shown, of a tenant and of a conversation
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_SPEEDS = (1, 2.5, 5, 10, 20, 40, 80, 160, 320)


@dataclass(eq=False)
class Progress:
    """One request. The device thread writes it, and any may read it."""

    number: int
    tenant: str
    conversation: str
    title: str
    job: Job
    began: float
    prefilled: int = 0
    first_token: float = 0.0

    @property
    def wait(self) -> float:
        return (self.first_token or time.monotonic()) - self.began

    @property
    def speed(self) -> float | None:
        later = len(self.job.reply) - 1
        return later / max(time.monotonic() - self.first_token, 1e-6) if later > 0 else None

    def shown(self) -> dict[str, Any]:
        phase = "decoding" if self.first_token else "prefilling" if self.job.match else "queued"
        return {
            "request": self.number,
            "conversation": self.conversation,
            "title": self.title,
            "phase": phase,
            "prompt_tokens": len(self.job.prompt.tokens),
            "ready_tokens": self.prefilled,
            "reply_tokens": len(self.job.reply),
            "first_token_seconds": self.wait,
            "tokens_per_second": self.speed,
        }


class Monitor:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._live: dict[int, Progress] = {}
        self._turns: defaultdict[str, OrderedDict[str, deque[dict[str, Any]]]]
        self._turns = defaultdict(OrderedDict)
        self._gauges: dict[str, Callable[[], float]] = {}
        # No metric names a tenant, so any key may read them all.
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        own: dict[str, Any] = {"namespace": "twinkv", "registry": self.registry}
        count, histogram = prometheus.Counter, prometheus.Histogram
        self._requests = count("requests", "Requests, by how they ended", ["outcome"], **own)
        self._matches = count("matches", "Replies, by what the cache offered", ["match"], **own)
        self._tokens = count("tokens", "Tokens, by the report's kinds", ["kind"], **own)
        self._waits = histogram("first_token_seconds", "From arrival", buckets=_SECONDS, **own)
        self._speeds = histogram("tokens_per_second", "Of each reply", buckets=_SPEEDS, **own)
        self.gauge("requests_in_flight", "Queued or running", lambda: self.in_flight)

    @property
    def in_flight(self) -> int:
        return len(self._live)

    def gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        self._gauges[name] = read
        prometheus.Gauge(name, text, namespace="twinkv", registry=self.registry).set_function(read)

    def begin(self, progress: Progress) -> None:
        with self._lock:
            self._live[progress.number] = progress

    def end(self, progress: Progress, outcome: str, report: Report | None = None) -> None:
        with self._lock:
            if not self._live.pop(progress.number, None):
                return
        self.count(outcome)
        self._tokens.labels("generated").inc(len(progress.job.reply))
        if not report:
            return
        self._matches.labels(report.match).inc()
        for kind in ("cached", "restored", "prefilled", "hidden", "drafted", "accepted"):
            self._tokens.labels(kind).inc(getattr(report, kind))
        self._waits.observe(progress.wait)
        if speed := progress.speed:
            self._speeds.observe(speed)
        with self._lock:
            own = self._turns[progress.tenant]
            turns = own.setdefault(progress.conversation, deque(maxlen=_TURNS))
            turns.append(progress.shown() | vars(report) | {"at": time.time()})
            own.move_to_end(progress.conversation)
            if len(own) > _CONVERSATIONS:
                own.popitem(last=False)

    def count(self, outcome: str) -> None:
        self._requests.labels(outcome).inc()

    def state(self, tenant: str) -> dict[str, Any]:
        with self._lock:
            live = [one.shown() for one in self._live.values() if one.tenant == tenant]
            conversations = [list(turns) for turns in reversed(self._turns[tenant].values())]
        gauges = {name: read() for name, read in self._gauges.items()}
        return {"live": live, "conversations": conversations, "gauges": gauges}
