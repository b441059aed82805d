"""The dashboard in a real browser: Chromium from PATH, else `playwright install chromium`'s."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.serving import reply_of, scripted, user
from tests.support.turns import GO, reminded

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=\"document.title='run'\"> <b>Fix it</b>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def test_it_asks_for_a_key_and_shows_each_turn_as_it_happens():
    with scripted("--api-key", "none") as server, sync_playwright() as playwright:
        program = shutil.which("chromium") or shutil.which("chromium-browser")
        page = playwright.chromium.launch(executable_path=program, args=QUIET).new_page()
        fetched, errors = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        for key, shown in (("wrong", "That key is wrong"), ("none", "SmolLM2")):
            page.get_by_label("API key").fill(key)
            page.get_by_role("button").click()
            expect(page.get_by_role("status")).to_contain_text(shown)

        go, pick = threading.Event(), server.engine.pick
        server.engine.pick = lambda *given: go.wait(30) and pick(*given)
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(server.chat, reminded(MARKUP, "Be brief."))
            expect(page.locator("#live")).to_contain_text(f"{MARKUP}prefilling")
            go.set()
        second = server.chat(user(MARKUP), reply_of(first.result()), GO).twinkv
        third = server.chat(reminded(MARKUP, "Be long."), reply_of(first.result()), GO).twinkv

        turns = page.locator("section .turn")
        expect(turns).to_have_count(3)
        expect(page.locator("section h3")).to_have_text(MARKUP)
        expect(turns.nth(1).locator(".hidden")).to_have_attribute(
            "title", f"{second['hidden']} hidden"
        )
        widths = [
            turns.nth(1).locator(f".{k}").bounding_box()["width"] for k in ("hidden", "computed")
        ]
        assert widths[0] / widths[1] == pytest.approx(
            second["hidden"] / second["prefilled"], rel=0.02
        )
        expect(turns.nth(2).locator(".reason")).to_have_text(third["reason"])
        expect(page.locator("#live")).to_have_text("None")
        assert page.title() == "twinkv" and not page.locator("img").count() and not errors
        assert all(url.startswith(server.url) for url in fetched)
