"""A fast reply leaves in few writes, and nothing waits for a later event."""

import asyncio

from twinkv_server.events import Failed, Text
from twinkv_server.runtime import outbox


def test_the_first_and_last_events_leave_at_once_and_those_between_together(monkeypatch):
    monkeypatch.setattr(outbox, "_WRITE_SECONDS", 3600)

    async def run():
        box = outbox.Outbox()
        box.put(Text("a"))
        first = await asyncio.wait_for(box.get(), 30)
        for event in (Text("b"), Text("c"), Failed("the end")):
            box.put(event)
            await asyncio.sleep(0.001)
        return first, await asyncio.wait_for(box.get(), 30)

    assert asyncio.run(run()) == ([Text("a")], [Text("b"), Text("c"), Failed("the end")])


def test_a_held_event_leaves_though_no_other_follows():
    async def run():
        box = outbox.Outbox()
        batches = []
        for text in "ab":
            box.put(Text(text))
            batches.append(await asyncio.wait_for(box.get(), 30))
        return batches

    assert asyncio.run(run()) == [[Text("a")], [Text("b")]]
