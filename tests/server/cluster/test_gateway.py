"""The gateway over stand-ins for Serve's handles, with no Ray."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest

from twinkv_server.cluster.gateway import Gateway
from twinkv_server.settings import Settings
from twinkv_server.web.guard import Access, guarded

START = {"type": "http.response.start", "status": 200, "headers": []}
PART = {"type": "http.response.body", "body": b"part ", "more_body": True}
END = {"type": "http.response.body", "body": b"end"}
LOST = ConnectionError()


@pytest.fixture(autouse=True)
def no_ping_times_out(monkeypatch):
    monkeypatch.setattr("twinkv_server.cluster.link._PING_TIMEOUT_SECONDS", None)


class Handle:
    """Each request gets `steps` in turn: a list to send, an error to raise, an event to await."""

    def __init__(self, *steps):
        self.steps = steps
        self.called = asyncio.Event()
        self.exchange = SimpleNamespace(remote=self.stream)
        self.is_healthy = SimpleNamespace(remote=asyncio.Future)  # a ping that never returns

    def options(self, stream):
        return self

    def stream(self, request):
        self.called.set()
        return Stream(self.steps)


class Stream:
    def __init__(self, steps):
        self.steps = iter(steps)

    def __aiter__(self):
        return self

    async def __anext__(self):
        for step in self.steps:
            if isinstance(step, Exception):
                raise step
            if isinstance(step, list):
                return step
            await step.wait()
        raise StopAsyncIteration

    def cancel(self):
        pass


async def send(gateway, path="/v1/chat/completions"):
    transport = httpx.ASGITransport(guarded(gateway, Access()))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        if path == "/health":
            return await client.get(path)
        body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
        return await client.post(path, json=body)


def test_a_request_that_does_not_reach_its_replica_goes_to_another():
    async def run(lost):
        handles = [Handle([], [START, END]), Handle([], [START, END])]
        handles[lost] = Handle(LOST)
        gateway = Gateway(Settings(), handles)
        assert (await send(gateway)).text == "end"
        return (await send(gateway, "/health")).json()["up"]

    # The request's first choice is the same both times, so it meets the lost replica once.
    assert sorted(len(asyncio.run(run(lost))) for lost in (0, 1)) == [1, 2]


def test_a_lost_replica_gives_a_status_or_ends_the_stream_with_an_error():
    before = asyncio.run(send(Gateway(Settings(), [Handle([], LOST)])))
    assert before.status_code == 503 and "replica 0 stopped" in before.text
    during = asyncio.run(send(Gateway(Settings(), [Handle([], [START, PART], LOST)])))
    assert during.text.startswith("part data: ") and "replica 0 stopped" in during.text


def test_a_request_holds_its_place_until_it_is_aborted():
    async def run():
        handle = Handle([], asyncio.Event())
        gateway = Gateway(Settings(parallel=1, max_queue=0), [handle])
        first = asyncio.create_task(send(gateway))
        await handle.called.wait()
        handle.steps = ([], [START, END])
        assert (await send(gateway)).status_code == 429
        gateway.abort_requests()
        assert (await first).status_code == 503
        assert (await send(gateway)).status_code == 200

    asyncio.run(run())


@pytest.mark.parametrize(("gpus", "admitted"), [(0, 4), (1, 32)])
def test_the_gateway_admits_as_many_as_a_replica_may_have_lanes(gpus, admitted):
    async def run():
        handle = Handle([], asyncio.Event())
        gateway = Gateway(Settings(max_queue=0), [handle], gpus)
        held = []
        for _ in range(admitted):
            handle.called.clear()
            held.append(asyncio.create_task(send(gateway)))
            await asyncio.wait_for(handle.called.wait(), 30)
        assert (await send(gateway)).status_code == 429
        gateway.abort_requests()
        await asyncio.gather(*held)

    asyncio.run(run())
