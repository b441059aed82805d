"""`twinkv bench` and `twinkv compare`, as a user runs them. No test depends on a time."""

import json
from xml.etree import ElementTree

import pytest

from tests.support.models import CACHE_DIR, HYBRID
from tests.support.serving import scripted, serving
from twinkv_server.commands.bench.report import Cell, Results, Row, chart, table
from twinkv_server.commands.cli import main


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


def compare(capsys, folder, *arguments):
    main(["compare", *map(str, arguments), "--html", str(folder / "page.html")])
    return capsys.readouterr().out, (folder / "page.html").read_text()


@pytest.mark.slow
def test_the_engines_agree_on_the_hybrid(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TWINKV_CACHE_DIR", str(CACHE_DIR))
    (tmp_path / "turns").write_text("Hello.\nThank you.\n\n<script>alert(1)</script>\n")
    out, page = compare(capsys, tmp_path, HYBRID, "--prompts", tmp_path / "turns", "--json")
    result = json.loads(out)
    assert [side["backend"] for side in result["sides"]] == ["jax", "mlx"]
    assert result["same_replies"] and result["same_decisions"]
    assert 0 < result["largest_error"] < 1e-3
    assert result["turns"][1]["replies"][0]["cache"]["match"] == "visible-prefix"
    assert "<script>" not in page and "&lt;script&gt;" in page and "http" not in page


def test_two_urls_that_differ(tmp_path, capsys):
    other = ["--history", "exact", "--chat-template", tmp_path / "bare.jinja"]
    other[-1].write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    with serving(HYBRID, "--backend", "mlx") as a, serving(HYBRID, "--backend", "mlx", *other) as b:
        out, page = compare(capsys, tmp_path, "--url", a.url, "--url", b.url, "--tokens", 6)
    assert "The replies differ. The cache decisions differ." in out
    assert "(margin " in out and "<mark>" in page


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
