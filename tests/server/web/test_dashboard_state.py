"""What the dashboard is told. `test_dashboard.py` checks what it shows."""

import base64
import hashlib
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.support.serving import held, scripted, user, wait_for

HI = user("Hi")
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in "ab"]


def state(server, key="none"):
    return httpx.get(f"{server.url}/dashboard.json", headers={"x-api-key": key}).json()


def status(server):
    [health] = state(server)["health"]
    return health["status"]


def test_the_page_is_whole_and_may_run_only_what_it_holds(fake):
    response = httpx.get(fake.url)
    policy = response.headers["content-security-policy"]
    inline = re.findall(r"<(?:script|style)>(.*?)</(?:script|style)>", response.text, re.S)
    hashes = {base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in inline}
    assert hashes and hashes == set(re.findall(r"'sha256-(.*?)'", policy))
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert re.findall(r'(?:src|href)="(.*?)"', response.text) == ["data:,"]


def test_an_engine_that_recovers_and_one_that_dies():
    with scripted() as server:
        server.engine.fail_in = 2
        with pytest.raises(openai.InternalServerError):
            server.chat(HI)
        [health] = state(server)["health"]
        assert (health["status"], health["engine_failures"]) == ("ok", 1) and health["failed_at"]

        server.engine.launch = None
        for _ in range(2):
            with pytest.raises(openai.InternalServerError):
                server.chat(HI)
        assert status(server) == "failed"
        assert state(server)["unserved_totals"] == {"refused": 1, "cancelled": 0, "failed": 2}
        metrics = httpx.get(f"{server.url}/metrics").text
        assert 'requests_total{outcome="failed"} 2.0' in metrics


def test_a_stuck_device_thread_is_stalled_and_an_idle_one_is_not(monkeypatch):
    monkeypatch.setattr("twinkv_server.runtime.worker.STALL_SECONDS", 0.05)
    with scripted("--parallel", 1) as server, ThreadPoolExecutor() as pool:
        with held(server):
            pool.submit(server.chat, HI)
            wait_for(lambda: status(server) == "stalled")
            pool.submit(server.chat, HI)
            wait_for(lambda: len(state(server)["live"]) == 2)
            stuck = state(server)
        assert stuck["gauges"]["step_seconds"] >= 0.05
        waiting = [(row["phase"], row["first_token_seconds"]) for row in stuck["live"]]
        assert waiting == [("prefilling", None), ("queued", None)]
        assert all(row["elapsed_seconds"] > 0 for row in stuck["live"])
        wait_for(lambda: not state(server)["live"] and not state(server)["gauges"]["step_seconds"])
        assert status(server) == "ok"


def test_each_request_that_is_not_served_leaves_a_row_for_its_tenant_alone():
    with scripted("--api-key", "none", "--api-key", "other", "--ctx", 256) as server:
        with pytest.raises(openai.BadRequestError):
            server.chat(user("word " * 300))
        for path in ("/chat/completions", "/v1/messages/count_tokens"):
            httpx.post(server.url + path, headers={"x-api-key": "none"}, json={})
        with held(server):
            server.chat(user("Never mind"), stream=True).close()
            wait_for(lambda: all(p.job.cancelled for p in server.service.monitor._live.values()))
        wait_for(lambda: not state(server)["live"])
        server.engine.fail_in = 2
        with pytest.raises(openai.InternalServerError):
            server.chat(user("Break"))
        server.service.prepare = None
        with pytest.raises(openai.InternalServerError):
            server.chat(HI)

        rows = state(server)["unserved"][::-1]
        assert [(row["outcome"], row.get("title") or row["status"]) for row in rows] == [
            ("refused", 400),
            ("refused", 404),
            ("refused", 400),
            ("cancelled", "Never mind"),
            ("failed", "Break"),
            ("failed", 500),
        ]
        assert "no room" in rows[0]["reason"] and "in the engine" in rows[4]["reason"]
        other = state(server, "other")
        assert not other["unserved"] and not any(other["unserved_totals"].values())


def test_a_flood_of_refusals_is_bounded_and_hides_no_failure():
    with scripted() as server, httpx.Client() as client:
        server.engine.fail_in = 2
        with pytest.raises(openai.InternalServerError):
            server.chat(HI)
        for _ in range(30):
            client.post(f"{server.url}/{'x' * 5000}")
        shown = state(server)
    assert [row["outcome"] for row in shown["unserved"]] == ["refused"] * 10 + ["failed"]
    assert shown["unserved_totals"]["refused"] == 30 and len(str(shown)) < 10_000


def test_the_median_of_two_turns_lies_between_them():
    with scripted() as server:
        assert set(state(server)["summary"].values()) == {None}
        server.chat(HI)
        server.chat(HI)
        shown = state(server)
    [(first, second)] = shown["conversations"]
    for field in ("first_token_seconds", "tokens_per_second"):
        assert shown["summary"][field] == pytest.approx((first[field] + second[field]) / 2)
    assert shown["summary"]["reused_share"] == second["cached"] / (2 * first["prompt_tokens"])
    assert first["began_at"] < first["at"] < second["began_at"]


def test_no_side_request_titles_its_conversation(fake, own):
    def title():
        shown = state(fake)
        return shown["titles"][shown["conversations"][0][0]["conversation"]]

    fake.chat(user("quota"), **own)
    fake.chat(user("Fix the parser."), **own)
    assert title() == "Fix the parser."
    fake.chat(user("Fix the parser."), tools=TOOLS, **own)
    fake.chat(user("Sum up this page. " * 100), **own)
    fake.chat(user("Search the code. " * 100), tools=TOOLS[:1], **own)
    assert title() == "Fix the parser."


CONTEXT = "<environment_context>\n  <cwd>/repo</cwd>\n</environment_context>"
RULES = "# AGENTS.md instructions for /repo\n\n<INSTRUCTIONS>\nBe brief.\n</INSTRUCTIONS>"


@pytest.mark.parametrize(
    ("texts", "title"),
    [
        ([RULES, CONTEXT, "Fix it."], "Fix it."),
        (['<ide_opened_file path="a.py">a</ide_opened_file>Fix\n  it.'], "Fix it."),
        ([f"Fix it.\n{CONTEXT}"], "Fix it."),
        (["<task>\nFix it.\n</task>\n<environment_details>x</environment_details>"], "Fix it."),
        (["<command-name>/init</command-name>\n<command-args></command-args>"], "/init"),
        (["# Plan\nFix <b>it</b>."], "# Plan Fix <b>it</b>."),
        (["<div> is not closed"], "<div> is not closed"),
        (["<note>Only a span.</note>"], "Untitled"),
        (["x" * 200], "x" * 99 + "…"),
    ],
)
def test_a_title_is_what_the_user_wrote(fake, own, texts, title):
    fake.chat(*map(user, texts), **own)
    assert state(fake)["conversations"][0][0]["title"] == title
