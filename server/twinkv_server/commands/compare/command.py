"""Finds or starts the two sides, and runs the conversations."""

import json
import secrets
import sys
import tempfile
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from twinkv_common.errors import StartupError

from ...model_files import SMALL_MODEL, ModelFiles, read_text, writing
from ..child import SERVE, Child
from ..client import Remote, ReplyError
from .measure import converse
from .views import Comparison, page, text

_CONVERSATIONS = [
    ["Write a Python function that reverses a string.", "Now give it a docstring."],
    ["What does `git rebase` do?", "And `git merge`?"],
]


def compare(flags: Namespace) -> None:
    conversations = _read(flags.prompts) if flags.prompts else _CONVERSATIONS
    if flags.url and (len(flags.url) != 2 or flags.model or flags.quantize or flags.dtype):
        raise StartupError("give --url twice, and no model settings; or give no --url")
    with writing(flags.html):
        tempfile.TemporaryFile(dir=flags.html.parent).close()  # so that a bad path fails at once
    with ExitStack() as stack:
        urls = flags.url or [_start(flags, backend, stack) for backend in ("jax", "mlx")]
        sides = [Remote.at(url, flags.api_key) for url in urls]
        if flags.url:  # what either has cached from earlier runs must not count
            tag = f"(Run {secrets.randbelow(10**6):06}.) "
            conversations = [[tag + first, *rest] for first, *rest in conversations]
        try:
            converse(sides, [f"{conversations[0][0][:13]} Hello."], 1)
            turns = [t for prompts in conversations for t in converse(sides, prompts, flags.tokens)]
        except ReplyError as error:
            raise StartupError(f"a request failed: {error}") from error
        facts = [{"model": side.model, **Remote.at(side.url, side.key).facts} for side in sides]
    comparison = Comparison.of(facts, turns)
    print(json.dumps(asdict(comparison), indent=1) if flags.json else text(comparison))
    with writing(flags.html):
        flags.html.write_text(page(comparison), "utf-8")
    print(f"wrote {flags.html}", file=sys.stderr)


def _start(flags: Namespace, backend: str, stack: ExitStack) -> str:
    files = ModelFiles.find(flags.model or SMALL_MODEL)
    print(f"starting {backend}", file=sys.stderr)
    command = [*SERVE, files.source, "--backend", backend, "--dtype", flags.dtype or "auto"]
    command += ["--ctx", str(min(flags.ctx, files.spec.max_positions)), "--parallel", "1"]
    command += ["--disk-cache", "off"]  # or one side would resume the other's states
    command += ["--speculate", "off", *(["--quantize", flags.quantize] if flags.quantize else [])]
    child = Child(command)
    stack.callback(child.stop)
    return child.url


def _read(path: Path) -> list[list[str]]:
    """A line is a user's turn, and a blank line starts another conversation."""
    conversations: list[list[str]] = [[]]
    for line in read_text(path).splitlines():
        if line.strip():
            conversations[-1].append(line.strip())
        else:
            conversations.append([])
    if not any(conversations):
        raise StartupError(f"{path} has no prompt: write one on each line")
    return list(filter(None, conversations))
