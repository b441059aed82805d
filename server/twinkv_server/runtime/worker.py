"""The one thread that owns the device."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

from twinkv_common.cache.archive import Archive
from twinkv_common.engine import Engine
from twinkv_common.model.sizing import Limits
from twinkv_common.scheduling.job import Job
from twinkv_common.scheduling.scheduler import Scheduler

log = logging.getLogger("twinkv")

STOPPING = "the server is stopping; try again"

# An agent's next turn usually comes sooner, and makes a save needless.
_SAVE_AFTER_SECONDS = 1.0
_RETRY_SECONDS = 60.0  # for what the write rate held back


class UnavailableError(Exception):
    """The engine is gone, or the server is stopping."""


class Worker:
    def __init__(
        self, make_engine: Callable[[], Engine], limits: Limits, archive: Archive | None = None
    ) -> None:
        """Returns once the engine is ready. It is made on the thread, as MLX requires."""
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._last: Callable[[], None] | None = None
        self._archive = archive
        self.healthy, self.stopping = True, False
        self.used_bytes = 0
        ready: Future[Scheduler] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(make_engine, limits, ready), daemon=True
        )
        self._thread.start()
        self._scheduler = ready.result()

    @property
    def epoch(self) -> int:
        return self._scheduler.epoch

    def submit(self, job: Job) -> None:
        with self._lock:
            if self.stopping:
                raise UnavailableError(STOPPING)
            if not self.healthy:
                raise UnavailableError("the engine has stopped; restart the server")
            self._inbox.put(job)

    def stop(self, last: Callable[[], None] | None = None) -> None:
        """`last` runs on the device thread, when it has stopped serving."""
        self._last, self.stopping = last, True
        self._inbox.put(None)
        self._thread.join()

    def _run(
        self, make_engine: Callable[[], Engine], limits: Limits, ready: Future[Scheduler]
    ) -> None:
        try:
            scheduler = Scheduler(engine := make_engine(), limits, self._archive)
        except BaseException as error:
            ready.set_exception(error)
            return
        ready.set_result(scheduler)
        try:
            while True:
                try:
                    if not self._receive(scheduler):
                        break
                    scheduler.tick()
                    self.used_bytes = engine.used_bytes()
                except Exception:
                    log.exception("the engine failed; its cached states are discarded")
                else:
                    continue
                # Outside the handler, whose traceback keeps the engine's old arrays alive.
                scheduler.recover()
            scheduler.wind_down()
            for _ in scheduler.saving():
                pass
            if self._last:
                self._last()
        except Exception:
            log.exception("the engine did not recover")
        finally:
            with self._lock:
                self.healthy = False
            while not self._inbox.empty():
                if job := self._inbox.get():
                    scheduler.submit(job)
            scheduler.fail_all()

    def _receive(self, scheduler: Scheduler) -> bool:
        """Hand over new jobs, waiting for one if idle. False once asked to stop."""
        patience = _SAVE_AFTER_SECONDS
        while not scheduler.busy or not self._inbox.empty():
            try:
                job = self._inbox.get(timeout=patience)
            except queue.Empty:
                for _ in scheduler.saving():
                    if not self._inbox.empty():
                        break
                patience = _RETRY_SECONDS
                continue
            if job is None:
                return False
            scheduler.submit(job)
        return True
