"""Text work stays off the device thread, and its failures stay with their request."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.serving import reply_of, scripted, system, user, wait_for
from tests.support.turns import GO
from twinkv_common.history.ledger import Ledger
from twinkv_common.history.planner import Planner
from twinkv_server.replies.grammar import Constraint
from twinkv_server.replies.parser import ReplyParser
from twinkv_server.tokenizing.detokenizer import Detokenizer

TEXT_WORK = [
    (Detokenizer, "push"),
    (ReplyParser, "feed"),
    (Constraint, "advance"),
    (Ledger, "add"),
    (Planner, "shift"),
]


@pytest.fixture(scope="module")
def server():
    with scripted("--ctx", 256, "--context-shift", "rebuild") as server:
        yield server


def do_all_text_work(server, **options):
    """A reply under a grammar that fills the context, and goes on after a shift."""
    server.say('{"a": "' + "word " * 120 + '"}')
    old = [user("An old turn. " * 35), {"role": "assistant", "content": "Noted."}]
    return server.chat(
        system("Be brief."),
        *old,
        user("Write."),
        response_format={"type": "json_object"},
        **options,
    )


def test_no_text_work_runs_on_the_device_thread(server, monkeypatch):
    threads = {}

    def spy(owner, name):
        method = getattr(owner, name)

        def spied(*arguments):
            threads.setdefault(name, set()).add(threading.current_thread())
            return method(*arguments)

        monkeypatch.setattr(owner, name, spied)

    for owner, name in [*TEXT_WORK, (server.engine, "launch")]:
        spy(owner, name)
    assert do_all_text_work(server).twinkv["shifts"] == 1
    [device_thread] = threads.pop("launch")
    assert len(threads) == len(TEXT_WORK)
    assert device_thread not in set.union(*threads.values())


@pytest.mark.parametrize(("owner", "name"), TEXT_WORK)
def test_an_exception_in_text_work_fails_that_request_alone(server, own, monkeypatch, owner, name):
    server.say("Fine.")
    opening = user(f"Remember {name}.")
    reply = reply_of(server.chat(opening, **own))
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="the request failed"):
            do_all_text_work(server)
    server.say("Fine.")
    report = server.chat(opening, reply, GO, **own).twinkv
    assert (report["match"], report["reason"]) == ("exact-prefix", None)
    assert server.service.worker.epoch == 0
    wait_for(lambda: not server.service.worker._scheduler.busy)


def test_a_reply_flows_while_other_requests_fill_the_thread_pool(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)  # which gives asyncio's pool five threads
    with scripted() as server, ThreadPoolExecutor(5) as clients:
        go_on, all_preparing, unblock = threading.Event(), threading.Barrier(6), threading.Event()
        pick, prepare = server.engine.pick, server.service.prepare
        server.engine.pick = lambda *given: go_on.wait(30) and pick(*given)
        server.say('{"a": 1}')
        stream = server.chat(GO, stream=True, response_format={"type": "json_object"}, timeout=20)

        def slow_prepare(request):
            all_preparing.wait(30)
            unblock.wait(60)
            return prepare(request)

        server.service.prepare = slow_prepare
        try:
            others = [clients.submit(server.chat, GO) for _ in range(5)]
            all_preparing.wait(30)
            go_on.set()
            for chunk in stream:
                assert chunk.choices[0].delta.content or chunk.choices[0].delta.role or chunk.usage
            assert chunk.choices[0].finish_reason == "stop"
        finally:
            unblock.set()
        assert all(other.result().choices for other in others)


def test_stopping_closes_the_engine():
    with scripted() as server:
        assert not server.engine.closed
    assert server.engine.closed
