"""The `twinkv` command."""

import argparse
import io
import logging
import os
import shlex
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from twinkv_common.errors import StartupError

from ..settings import Settings
from .flags import Join, JoinKeys, On, Parser, integer, keys, matching, size, size_or_off, switch
from .launch import AGENTS

# Imported only when run, since some are slow to import.
_COMMANDS = {
    "serve": ".serve",
    "chat": ".terminal",
    "launch": ".launch",
    "probe": ".probe.matrix",
    "bench": ".bench.command",
    "compare": ".compare.command",
    "cache": ".cache",
    "doctor": ".doctor",
}
_URL = matching(r"https?://\S+", "a URL, such as http://127.0.0.1:8000")


def main(arguments: Sequence[str] | None = None) -> None:
    flags = parse(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's text need not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("twinkv").setLevel(logging.INFO)
    try:
        run = getattr(import_module(_COMMANDS[flags.command], __package__), flags.command)
        run(settings_from(flags) if flags.command in ("serve", "doctor") else flags)
    except StartupError as error:
        sys.exit(f"twinkv: {error}")
    except KeyboardInterrupt:
        os._exit(130)  # a load or a compile on the device thread cannot be interrupted


def parse_settings(arguments: Sequence[str]) -> Settings:
    """`arguments` are those that follow `twinkv serve`."""
    return settings_from(parse(["serve", *arguments]))


def settings_from(flags: argparse.Namespace) -> Settings:
    given = {name: value for name, value in vars(flags).items() if name in Settings.__annotations__}
    given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    given["dtype"] = None if flags.dtype == "auto" else flags.dtype
    given["quantize"] = flags.quantize and int(flags.quantize)
    given["thinking"] = {"on": True, "off": False}.get(given.get("thinking", ""))
    return Settings(**given)


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = Parser(prog="twinkv", description="An LLM server for coding agents.")
    parser.add_argument("--version", action="version", version=version("twinkv"))
    commands = parser.add_subparsers(dest="command", required=True)
    variables = "Each flag is also a variable: --cache-memory is TWINKV_CACHE_MEMORY."
    _serve_flags(commands.add_parser("serve", help="serve a model over HTTP", epilog=variables))

    talk = commands.add_parser(
        "chat", help="chat with a running server, and see what each turn reuses"
    )
    start = commands.add_parser("launch", help="start a coding agent against a running server")
    local = f"http://127.0.0.1:{os.environ.get('TWINKV_PORT') or 8000}"
    for client in (talk, start):
        client.flag("--url", _URL, local, "the server")
        client.flag("--api-key", keys, None, "the server's key", metavar="KEY")
    talk.flag("--system", str, None, "a system prompt", metavar="TEXT")
    talk.flag("--max-tokens", integer(1, 2**24), None, "the longest reply", metavar="N")
    start.add_argument("agent", choices=list(AGENTS))
    start.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the agent")

    check = commands.add_parser(
        "probe", help="check on a model that shift and speculation are sound"
    )
    _model_flags(check)
    check.add_argument(
        "--speculate", choices=["ngram", "mtp"], default="ngram", help="in cells A1 and A2"
    )
    check.flag(
        "--ctx", integer(64, 2**24), None, "the context to cross (default: that of the texts)"
    )
    check.flag("--branches", integer(1, 5), "5", "how often each marker is asked about")
    check.flag(
        "--texts",
        Path,
        None,
        "a JSON file (default: the model's probe.json, else built in)",
        metavar="FILE",
    )
    check.add_argument("--json", action="store_true", help="print JSON in place of the table")
    check.set_defaults(deterministic=False)

    _bench_flags(commands.add_parser("bench", help="measure servers against each other"))
    _compare_flags(commands.add_parser("compare", help="run the same prompts on both engines"))

    saved = commands.add_parser("cache", help="list, prune or clear the disk cache")
    saved.add_argument("action", nargs="?", choices=["list", "prune", "clear"], default="list")
    saved.add_argument("--disk-cache", type=size, metavar="SIZE", help="prune down to this")
    text = "prune what has been unused so long"
    saved.add_argument("--older-than", type=integer(0, 10**4), metavar="DAYS", help=text)
    doctor = commands.add_parser("doctor", help="say what this machine can run, and what it lacks")
    _model_flags(doctor)
    _room_flags(doctor)

    flags, extra = parser.parse_known_args(arguments)
    if extra:  # only flags are repeated, since a stray word may be a key
        shown = (
            word.partition("=")[0] if word.startswith("-") else "a stray word" for word in extra
        )
        parser.error(f"unrecognized arguments: {', '.join(shown)}")
    if flags.command == "serve":
        for name in ("transient_tag", "api_key", "allow_origin", "allow_host"):
            setattr(flags, name, given.split(",") if (given := getattr(flags, name)) else [])
    elif flags.command == "launch" and any(a.split("=")[0] == "--url" for a in flags.arguments[:1]):
        start.error("--url goes before the agent's name")
    return flags


def _model_flags(parser: Parser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        default=os.environ.get("TWINKV_MODEL"),
        help="a Hub id or a folder (default: a small model that suits the device)",
    )
    flag, choice = parser.flag, parser.choice
    choice("--backend", ["auto", "mlx", "jax"], "auto", "auto is MLX on Metal, else JAX")
    choice("--dtype", ["auto", "bfloat16", "float32"], "auto", "auto is float32 only on a CPU")
    choice("--quantize", ["8", "4"], None, "pack the weights to so many bits as they load")
    flag("--tensor-parallel", integer(1, 256), "1", "devices that share the model", metavar="N")
    flag("--cache-memory", size, None, "the cache's budget, such as 8GiB", metavar="SIZE")
    flag("--chat-template", Path, None, "a Jinja file in place of the model's", metavar="FILE")
    flag(
        "--mtp-head",
        Path,
        None,
        "safetensors with the MTP head that the model lacks",
        metavar="FILE",
    )


def _room_flags(parser: Parser) -> None:
    flag = parser.flag
    flag("--ctx", integer(2, 2**24), None, "tokens per conversation (default: the most that fits)")
    flag("--parallel", integer(1, 256), "4", "requests computed together")


def _serve_flags(serve: Parser) -> None:
    _model_flags(serve)
    flag, choice = serve.flag, serve.choice
    flag("--host", str, "127.0.0.1", "the address to listen on")
    flag("--port", integer(0, 65535), "8000", "0 takes any free port")
    _room_flags(serve)
    flag("--replicas", integer(1, 4096), None, "copies of the model, on Ray Serve", metavar="N")
    address = matching(r"auto|[^\s/]+:\d+", "a Ray head's HOST:PORT, or auto")
    flag("--ray-address", address, None, "the cluster to join (default: start a local one)")
    flag("--max-queue", integer(0, 10**6), "256", "requests that may wait; more get a 429")
    choice("--history", ["live", "exact"], "live", "exact shows the model just what is sent")
    choice("--context-shift", ["off", "rebuild", "slide"], "off", "what happens at the limit")
    choice("--speculate", ["auto", "off", "ngram", "mtp"], "auto", "where drafts come from")
    flag(
        "--deterministic",
        switch,
        "no",
        "the same bits alone or in company, cold or warm",
        action=On,
        nargs=0,
    )
    choice("--thinking", ["on", "off"], None, "for the requests that do not say")
    tags = matching(r"[\w:.-]+(,[\w:.-]+)*", "a tag's bare name, such as my-note")
    text = "one more tag whose blocks clients drop; repeatable"
    flag("--transient-tag", tags, None, text, action=Join, metavar="TAG")
    flag("--disk-cache", size_or_off, "20GiB", "the quota for saved states, or off", metavar="SIZE")
    flag("--disk-rate", size, "32GiB", "the most that is saved in an hour", metavar="SIZE")
    flag("--api-key", keys, None, "a tenant's key; repeatable", action=JoinKeys, metavar="KEY")
    flag("--allow-anonymous", switch, "no", "serve other machines with no key", action=On, nargs=0)
    origin = r"(\*|[a-z-]+://[^\s/,]+)"
    origins = matching(f"{origin}(,{origin})*", "an origin, such as http://localhost:3000")
    text = "a web page's origin that may call; repeatable"
    flag("--allow-origin", origins, None, text, action=Join, metavar="ORIGIN")
    hosts = matching(r"[\w.-]+(,[\w.-]+)*", "a host's name, with no port")
    flag(
        "--allow-host",
        hosts,
        None,
        "a name it is reached by; repeatable",
        action=Join,
        metavar="NAME",
    )


def _bench_flags(bench: Parser) -> None:
    def options(text: str) -> str:
        shlex.split(text)
        return text

    add = bench.add_argument
    add("model", nargs="?", metavar="MODEL", help="a Hub id or a folder (default: SmolLM2)")
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    text = "start twinkv with these flags, as in --twinkv='--quantize 8'; repeatable"
    add("--twinkv", type=options, nargs="?", const="", metavar="FLAGS", help=text, **repeatable)
    add("--url", type=_URL, help="an OpenAI-compatible server; repeatable", **repeatable)
    add("--api-key", type=keys, metavar="KEY", help="for the servers at --url")
    add("--peer", choices=["llama.cpp", "mlx-lm"], help="start a peer; repeatable", **repeatable)
    add("--gguf", type=Path, metavar="FILE", help="the same weights, for llama.cpp")
    add("--only", metavar="WORKS", help="such as prefill-2k,decode (default: all)")
    add("--rounds", type=integer(1, 100), default=3, metavar="N", help="(default: 3)")
    add(
        "--tokens", type=integer(2, 1024), default=128, metavar="N", help="per reply (default: 128)"
    )
    add("--out", type=Path, default=Path(), metavar="FOLDER", help="for the table, JSON and chart")


def _compare_flags(compare: Parser) -> None:
    add = compare.add_argument
    add("model", nargs="?", metavar="MODEL", help="a Hub id or a folder (default: SmolLM2)")
    add("--url", type=_URL, action="append", help="a running twinkv; give two, in place of MODEL")
    compare.flag("--api-key", keys, None, "for the servers at --url", metavar="KEY")
    add("--dtype", choices=["auto", "bfloat16", "float32"], help="as for serve")
    add("--quantize", choices=["8", "4"], help="as for serve")
    add("--ctx", type=integer(2, 2**24), default=4096, metavar="N", help="(default: 4096)")
    text = "a user's turn on each line, and a blank line between conversations"
    add("--prompts", type=Path, metavar="FILE", help=text)
    add("--tokens", type=integer(1, 2**24), default=48, metavar="N", help="per reply (default: 48)")
    add("--json", action="store_true", help="print JSON in place of the text")
    add("--html", type=Path, default=Path("compare.html"), metavar="FILE", help="the page to write")
