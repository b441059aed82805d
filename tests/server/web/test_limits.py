"""Oversized requests, a full queue and slow readers. `bench/refusals.py` times the first."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlparse

import httpx
import pytest

from tests.support.bodies import OVERSIZED, body_of
from tests.support.serving import scripted, user, wait_for


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
@pytest.mark.parametrize("name", OVERSIZED)
def test_an_oversized_request_is_refused_with_little_of_it_tokenised(fake, name, path, monkeypatch):
    vocabulary, read = fake.service.model.tokenizer.vocabulary, []
    encode = vocabulary.encode
    monkeypatch.setattr(
        vocabulary, "encode", lambda c, text: read.append(len(text)) or encode(c, text)
    )
    answer = httpx.post(fake.url + path, content=body_of(name), timeout=60)
    _, status, causes = OVERSIZED[name]
    assert answer.status_code == status and any(c in answer.text for c in causes.split("|"))
    assert sum(read) < 200_000


def test_a_body_with_no_declared_length_is_limited_too(fake):
    parts = (b" " * 1_000_000 for _ in range(40))
    assert httpx.post(f"{fake.url}/v1/responses", content=parts, timeout=60).status_code == 413


def test_a_full_queue_answers_429_and_then_recovers():
    with scripted("--parallel", 1, "--max-queue", 1) as server, ThreadPoolExecutor(2) as pool:
        go, pick = threading.Event(), server.engine.pick
        server.engine.pick = lambda *given: go.wait(30) and pick(*given)
        admitted = [pool.submit(server.chat, user(f"Hi {n}")) for n in range(2)]
        wait_for(lambda: server.service.monitor.in_flight == 2)
        answer = httpx.post(f"{server.url}/v1/messages", json={"messages": [user("Hi")]})
        go.set()
        assert (answer.status_code, answer.headers["retry-after"]) == (429, "1")
        assert answer.json()["error"]["type"] == "rate_limit_error"
        assert all(one.result().choices for one in admitted) and server.chat(user("Hi")).choices


def test_a_reader_that_never_reads_holds_neither_a_lane_nor_the_queue():
    with scripted("--parallel", 1, "--max-queue", 0) as server, socket.socket() as stalled:
        server.say(" on", end=False)
        body = json.dumps({"messages": [user("Hi")], "stream": True, "max_tokens": 8000})
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", urlparse(server.url).port))
        head = (
            f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}"
        )
        stalled.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_for(lambda: server.engine.computed > 8000 and not server.service.monitor.in_flight)
        assert server.chat(user("Hi"), max_tokens=2).usage.completion_tokens == 2


def test_a_hang_up_in_a_prefill_stops_it_and_keeps_what_was_computed():
    with scripted() as server:
        go, step, long = threading.Event(), server.engine.launch, user("word " * 3000)
        server.engine.launch = lambda rows: (
            (server.engine.computed < 512 or go.wait(30)) and step(rows)
        )
        with server.chat(long, stream=True):
            wait_for(lambda: server.engine.computed == 512)
        wait_for(lambda: all(p.job.cancelled for p in server.service.monitor._live.values()))
        go.set()
        wait_for(lambda: not server.service.monitor.in_flight)
        assert server.engine.computed == 768 == server.chat(long).twinkv["cached"]
