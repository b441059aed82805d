"""`twinkv bench` and `twinkv compare`, as a user runs them. No test depends on a time."""

import json
import sys
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from tests.support.browser import DESKTOP, PHONE, chromium, fits
from tests.support.models import CACHE_DIR, HYBRID
from tests.support.serving import scripted, serving
from twinkv_server.commands.bench.chart import chart
from twinkv_server.commands.bench.report import Cell, Results, Row, table
from twinkv_server.commands.cli import main
from twinkv_server.commands.compare.measure import Comparison, Fork, Reply, Turn
from twinkv_server.commands.compare.views import page, text


def test_every_work_at_a_url_and_one_that_cannot_run(tmp_path, capsys):
    with scripted("--ctx", 8192) as roomy, scripted("--ctx", 1024) as small:
        for server in (roomy, small):
            server.say("one two", end=False)
        urls = ["--url", roomy.url, "--url", f"{small.url}/v1"]
        main(["bench", *urls, "--rounds", "2", "--tokens", "8", "--out", str(tmp_path)])
    rows = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert len(rows) == 11
    timed = {name: row["cells"][roomy.url]["values"] for name, row in rows.items()}
    del timed["pause in an 8k prefill"]  # the fake engine's stream may be over too soon
    assert all(len(values) == 2 and min(values) > 0 for values in timed.values())
    assert "maximum context" in rows["prefill, 2k"]["cells"][f"{small.url}/v1"]["failure"]
    assert capsys.readouterr().out == (tmp_path / "bench.md").read_text()
    assert "4 streams" in "".join(ElementTree.parse(tmp_path / "bench.svg").getroot().itertext())


@pytest.mark.slow
def test_it_starts_twinkv_and_an_absent_peer_is_not_run(tmp_path, capsys):
    contestants = ["--twinkv=--backend mlx", "--peer", "llama.cpp"]
    few = ["--only", "decode", "--rounds", "1", "--tokens", "8"]
    main(["bench", str(HYBRID), *contestants, *few, "--out", str(tmp_path)])
    out = capsys.readouterr().out
    assert "llama.cpp was not run" in out and "second start" in out and "peak memory" in out


def test_a_lead_above_one_is_always_good_and_names_stay_text():
    cells = {"a": Cell([2.0, 4.0]), "<b>|\x1b": Cell([1.0, 1.0])}
    rows = {"decode": Row("tokens/s", cells), "start": Row("s", cells)}
    results = Results("m", "", 1e9, 2, dict.fromkeys(cells, ""), rows)
    *_, speed, wait = table(results).splitlines()
    assert speed.split("|")[-2].strip() == "3 (2-4)"
    assert wait.split("|")[-2].strip() == "0.375 (0.25-0.5)"
    assert "<b>|\ufffd" in "".join(ElementTree.fromstring(chart(results)).itertext())


def test_the_chart_keeps_every_character_of_a_long_name():
    flags = "twinkv --backend jax --dtype bfloat16 --quantize {} --parallel 8 --history exact"
    names = [flags.format(8), flags.format(4), f"http://{'a' * 60}:8001", f"http://{'a' * 60}:8002"]
    rows = {"decode": Row("tokens/s", {name: Cell([1.0]) for name in names})}
    svg = ElementTree.fromstring(chart(Results("m", "", 1e9, 1, dict.fromkeys(names, ""), rows)))
    lines = [line for line in svg if line.get("x") == "20"]
    assert "".join(line.text for line in lines).replace(" ", "") == "".join(names).replace(" ", "")
    assert max(len(line.text) for line in lines) <= 33
    heights = [int(line.get("y")) for line in lines]
    assert all(lower - upper >= 12 for upper, lower in pairwise([*heights, int(svg.get("height"))]))


def test_the_table_is_markdown_whatever_the_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "10")
    monkeypatch.setenv("FORCE_COLOR", "1")
    rows = {"decode": Row("tokens/s", {"[b]:smile:": Cell([2.0], [5e8])})}
    results = Results("m", "", 1e9, 1, {"[b]:smile:": "", "peer": "it is away"}, rows)
    assert table(results).splitlines()[1:] == [
        "",
        "| Work              | [b]:smile: | peer    | lead over peer |",
        "| ----------------- | ---------- | ------- | -------------- |",
        "| decode (tokens/s) | 2 [50%]    | not run |                |",
        "",
        "peer was not run: it is away.",
    ]


def comparison_of(*words):
    """Both sides reply with these tokens, and the second is taken for the fork."""
    tokens = [{"bytes": list(word if isinstance(word, bytes) else word.encode())} for word in words]
    cache = {"match": "miss", "cached": 0, "prefilled": 5, "hidden": 0}
    reply = Reply("", tokens, cache, first_token_seconds=1, tokens_per_second=2)
    fork = Fork(1, ["<i>", ""], [0.5, None])
    turn = Turn("<p>\x1b", [reply, reply], same_history=True, same_decisions=True, fork=fork)
    side = {"backend": "jax", "device": "cpu", "model": "<m>", "dtype": "float32", "bits": None}
    side |= {"weight_bytes": 0, "peak_bytes": 0}
    return Comparison.of([side, side], [turn])


def test_replies_wrap_only_in_a_terminal_and_stay_text(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    long = "[bold]:smile: " * 20 + "x" * 70
    comparison = comparison_of(long, "\x1b")
    assert f"{long}\ufffd | {long}\ufffd" in text(comparison).splitlines()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    wrapped = [line for line in text(comparison).splitlines() if " |" in line]
    assert max(map(len, wrapped)) <= 60
    assert "".join(wrapped).count("xx") == 70


def test_the_page_escapes_every_text_and_marks_the_fork():
    html = page(comparison_of("<a>", "<i>", "&"))
    assert html.count("<p>&lt;a&gt;<mark>&lt;i&gt;</mark>&amp;</p>") == 2
    assert "<h2>&lt;p&gt;" in html and "<m>" not in html and "<i>" not in html


@pytest.mark.parametrize(
    ("words", "shown", "named"),
    [
        ([b"5 \xe2\x82", b"\xac", "!"], "5 <mark>€</mark>!", "the part AC of '€'"),
        (["a", b"\xf0\x9f", b"\x98\x80b"], "a<mark>😀</mark>b", "the part F0 9F of '😀'"),
        ([b"\xe4", b"\xb8\xad\xe6", b"\x96\x87"], "<mark>中文</mark>", "B8 AD E6 of '中文'"),
        (["cafe", "\u0301", "s"], "caf<mark>e\u0301</mark>s", "'\u0301'"),
        (["a", "\n", "b"], "a<mark>↵\n</mark>b", r"'\n'"),
        (["a", " \t", "b"], "a<mark>␣⇥</mark>b", r"' \t'"),
        (["a", "\u200b", "b"], "a<mark>[U+200B]</mark>b", r"'\u200b'"),
    ],
)
def test_a_fork_is_marked_on_whole_characters_that_can_be_seen(words, shown, named):
    comparison = comparison_of(*words)
    assert f"<p>{shown}</p>" in page(comparison)
    assert f"{named} (margin" in text(comparison)


def test_a_fork_at_the_end_of_a_reply_is_marked():
    comparison = comparison_of("Fine.")
    comparison.turns[0].fork.margins = [None, None]
    assert "<p>Fine.<mark>[end]</mark></p>" in page(comparison)


@pytest.mark.slow
def test_the_page_puts_the_sides_in_columns_and_on_a_phone_in_rows():
    html = page(comparison_of("x" * 300, "\n", "Some more words. " * 9))
    with chromium() as browser:
        for screen, in_columns in ((DESKTOP, True), (PHONE, False)):
            tab = browser.new_page(**screen)
            tab.set_content(html)
            *_, first, second = (side.bounding_box() for side in tab.locator(".side").all())
            assert fits(tab) and first["width"] > 300
            assert (first["y"] == second["y"]) == in_columns
            assert tab.locator("mark").first.bounding_box()["width"] > 5


def compare(capsys, folder, *arguments):
    main(["compare", *map(str, arguments), "--html", str(folder / "page.html")])
    return capsys.readouterr().out, (folder / "page.html").read_text()


@pytest.mark.slow
def test_the_engines_agree_on_the_hybrid(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TWINKV_CACHE_DIR", str(CACHE_DIR))
    (tmp_path / "turns").write_text("Hello.\nThank you.\n\n<script>alert(1)</script>\n")
    out, html = compare(capsys, tmp_path, HYBRID, "--prompts", tmp_path / "turns", "--json")
    result = json.loads(out)
    assert [side["backend"] for side in result["sides"]] == ["jax", "mlx"]
    assert result["same_replies"] and result["same_decisions"]
    assert 0 < result["largest_error"] < 1e-3
    assert result["turns"][1]["replies"][0]["cache"]["match"] == "visible-prefix"
    assert "<script>" not in html and "&lt;script&gt;" in html and "http" not in html


def test_two_like_servers_are_told_apart_and_every_decision_is_shown(tmp_path, capsys):
    with scripted() as a, scripted() as b:
        with_password = b.url.replace("//", "//me:swordfish@")
        out, html = compare(capsys, tmp_path, "--url", a.url, "--url", with_password)
    for shown in (out, html):
        assert f"A: {a.url}" in shown and f"B: {b.url}" in shown and "swordfish" not in shown
        assert "hidden 0, dropped 0, shifts 0" in shown


def test_two_urls_that_differ(tmp_path, capsys):
    other = ["--history", "exact", "--chat-template", tmp_path / "bare.jinja"]
    other[-1].write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    with serving(HYBRID, "--backend", "mlx") as a, serving(HYBRID, "--backend", "mlx", *other) as b:
        out, html = compare(capsys, tmp_path, "--url", a.url, "--url", b.url, "--tokens", 6)
    assert "The replies differ. The cache decisions differ." in out
    assert "(margin " in out and "<mark>" in html


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bench", "--only", "warp"], "'warp' is not a work"),
        (["bench", str(HYBRID), "--only", "decode", "--twinkv=--quantize 5"], "one of 8, 4"),
        (["compare", "--url", "http://127.0.0.1:1"], "--url twice"),
        (["compare", "--prompts", "nowhere"], "cannot read nowhere"),
        (["compare", "--html", "no/such/page.html"], "cannot write"),
    ],
)
def test_bad_input(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=cause):
        main(arguments)
