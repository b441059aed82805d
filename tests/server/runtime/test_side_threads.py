"""Work on the pools' threads neither races nor fails unseen."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.support.serving import scripted, user, wait_for
from twinkv_common.scheduling.anticipation import Anticipator
from twinkv_common.scheduling.job import MOST_IDLE_JOBS
from twinkv_server.api.memory import Memory


def test_two_first_requests_share_one_response_store(monkeypatch):
    both_making_one = threading.Barrier(2)
    make = Memory.__init__

    def make_when_the_other_does(*arguments):
        with suppress(threading.BrokenBarrierError):
            both_making_one.wait(0.5)
        make(*arguments)

    monkeypatch.setattr(Memory, "__init__", make_when_the_other_does)
    with scripted() as server, ThreadPoolExecutor(2) as pool:
        create = server.client.responses.create
        texts = ["Apples", "Pears"]
        firsts = list(pool.map(lambda text: create(model="any", input=text), texts))
        for text, first in zip(texts, firsts, strict=True):
            create(model="any", input="More", previous_response_id=first.id)
            assert text in server.context()


def test_an_exception_in_idle_planning_is_logged(fake, monkeypatch, caplog):
    def fail(*arguments):
        raise LookupError("no such turn")

    monkeypatch.setattr(Anticipator, "jobs_after", fail)
    assert fake.chat(user("Hi")).choices[0].message.content == "Fine."
    wait_for(lambda: "LookupError: no such turn" in caplog.text, seconds=5)


def test_only_the_latest_turns_wait_for_a_busy_idle_planner(fake, monkeypatch):
    planned, release = [], threading.Event()

    def plan_slowly(anticipator, turn):
        planned.append(turn)
        release.wait(60)
        return []

    monkeypatch.setattr(Anticipator, "jobs_after", plan_slowly)
    fake.service.anticipate("first")
    wait_for(lambda: "first" in planned)
    for turn in range(1000):
        fake.service.anticipate(turn)
    release.set()
    wait_for(lambda: 999 in planned)
    assert planned[planned.index("first") + 1 :] == list(range(1000 - MOST_IDLE_JOBS, 1000))
