"""Command lines and variables, above all where Click's own habits differ from twinkv's."""

import os
import shlex
import subprocess
import sys
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import pytest

from twinkv_server.commands.cli import main, parse, parse_settings
from twinkv_server.settings import Settings


@pytest.fixture
def words(monkeypatch):
    """Splits a line as a shell would, and sets the variables at its start."""
    for name in list(os.environ):
        if name.startswith("TWINKV_"):
            monkeypatch.delenv(name)

    def split(line):
        arguments = shlex.split(line)
        while arguments and arguments[0].startswith("TWINKV_"):
            monkeypatch.setenv(*arguments.pop(0).split("=", 1))
        return arguments

    return split


def test_every_setting_has_a_flag_with_its_default(words):
    assert parse(["serve"]).params.keys() == {field.name for field in fields(Settings)}
    assert parse_settings([]) == Settings()


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("serve --port=1 model --port 2", "port", 2),
        ("serve --quantize 4", "quantize", 4),
        ("serve --thinking off", "thinking", False),
        ("serve --disk-cache off", "disk_cache", 0),
        ("serve -- --odd", "model", "--odd"),
        ("serve --api-key=-a=b", "api_key", ("-a=b",)),
        ("TWINKV_MODEL=model doctor", "model", "model"),
        ("TWINKV_CACHE_MEMORY=1.5GiB serve", "cache_memory", 3 << 29),
        ("TWINKV_CACHE_MEMORY=bad serve --cache-memory 2m", "cache_memory", 2 << 20),
        ("TWINKV_PORT= serve", "port", 8000),
        ("TWINKV_API_KEY= serve", "api_key", ()),
        ("TWINKV_API_KEY=a,b serve", "api_key", ("a", "b")),
        ("TWINKV_ALLOW_HOST=a serve --allow-host b,c --allow-host d", "allow_host", (*"bcd",)),
        ("TWINKV_DETERMINISTIC=Yes serve", "deterministic", True),
        ("TWINKV_DETERMINISTIC=0 serve", "deterministic", False),
        ("TWINKV_DETERMINISTIC=bad serve --deterministic", "deterministic", True),
        ("TWINKV_PORT=9 chat", "url", "http://127.0.0.1:9"),
        ("TWINKV_PORT=9 TWINKV_URL=http://a launch codex", "url", "http://a"),
        ("chat --system '- be brief'", "system", "- be brief"),
        ("TWINKV_TEXTS=a probe", "texts", Path("a")),
        ("TWINKV_SPECULATE=mtp probe", "speculate", "ngram"),
        ("TWINKV_DISK_CACHE=1g cache", "disk_cache", None),
        ("TWINKV_MODEL=model bench", "model", None),
        ("TWINKV_API_KEY=a bench", "api_key", None),
        ("TWINKV_API_KEY=a compare", "api_key", "a"),
        ("TWINKV_CTX=9 compare", "ctx", 4096),
        ("TWINKV_URL=http://a compare", "url", ()),
        ("bench --twinkv --rounds 1 --twinkv= --twinkv", "twinkv", ("", "", "")),
        ("bench --twinkv=--deterministic", "twinkv", ("--deterministic",)),
        ("bench --twinkv '--quantize 8'", "twinkv", ("--quantize 8",)),
        ("launch claude -h --api-key a", "arguments", ("-h", "--api-key", "a")),
        ("launch claude -- -p -- ''", "arguments", ("-p", "--", "")),
        ("launch -- claude -p", "arguments", ("-p",)),
    ],
)
def test_what_a_line_gives(words, line, name, value):
    assert parse(words(line)).params[name] == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "the following arguments are required: command (see `twinkv --help`)"),
        ("sesame", "choose from serve, chat"),
        ("serve --por 1", "unrecognized arguments: --por"),
        ("serve model sesame --key=sesame", "unrecognized arguments: a stray word, --key"),
        ("launch --key sesame claude", "choose from claude"),
        ("serve --port --api-key=sesame", "argument --port: expected one argument"),
        ("serve --api-key --allow-anonymous", "argument --api-key: expected one argument"),
        ("serve --api-key open,sesame", "a key has no comma"),
        ("TWINKV_API_KEY='open sesame' serve", "argument --api-key: a key is printable ASCII"),
        ("serve --port x --port 1", "from 0 to 65535 (see `twinkv serve --help`)"),
        ("serve --deterministic=no", "argument --deterministic: it takes no value"),
        ("TWINKV_ALLOW_ANONYMOUS=on serve", "'on' is not yes or no"),
        ("bench --twinkv --deterministic", "unrecognized arguments: --deterministic"),
        ("""bench '--twinkv=--api-key "sesame'""", "no closing quotation"),
        ("launch claude --url=http://a", "--url goes before the agent's name"),
    ],
)
def test_a_bad_line_gets_one_line_that_shows_no_key(words, capsys, line, message):
    with pytest.raises(SystemExit) as stop:
        parse(words(line))
    out, err = capsys.readouterr()
    assert (stop.value.code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("twinkv: ") and message in err and "sesame" not in err


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-h", "list, prune or clear"),
        ("--version", version("twinkv")),
        ("TWINKV_API_KEY=sesame serve -h", "--allow-origin ORIGIN"),
        ("TWINKV_API_KEY=sesame chat --help", "--max-tokens N"),
    ],
)
def test_help(words, capsys, line, said):
    with pytest.raises(SystemExit) as stop:
        main(words(line))
    out = capsys.readouterr().out
    assert stop.value.code == 0 and said in out and "sesame" not in out


def test_help_imports_nothing_slow():
    slow = ["httpx", "jax", "mlx", "numpy", "pydantic", "rich", "uvicorn"]
    script = f"import sys; sys.modules.update(dict.fromkeys({slow})); import twinkv_server.__main__"
    subprocess.run([sys.executable, "-c", script, "--help"], check=True, capture_output=True)
