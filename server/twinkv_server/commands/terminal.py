"""`twinkv chat`."""

import re
import secrets
import sys
import time
from argparse import Namespace
from contextlib import suppress
from typing import Any

from .client import Remote, ReplyError

# A model's text must not drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(flags: Namespace) -> None:
    remote = Remote.at(flags.url, flags.api_key)
    with suppress(ImportError):
        import readline  # noqa: F401 - gives `input` line editing and history
    _show(f"{remote.model}, context {remote.ctx}. /clear starts over, Ctrl-D leaves.\n", dim=True)
    opening = [{"role": "system", "content": flags.system}] if flags.system else []
    history = list(opening)
    options = {"prompt_cache_key": secrets.token_hex(8), "max_tokens": flags.max_tokens}
    while True:
        try:
            line = input("> ")
        except (EOFError, KeyboardInterrupt):
            _show("\n")
            return
        if line.strip() == "/clear":
            history = list(opening)
        elif line.strip():
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [
                    *asked,
                    {"role": "assistant", "content": _turn(remote, options | {"messages": asked})},
                ]
            except (ReplyError, KeyboardInterrupt) as error:
                _show(f"\n[{str(error) or 'stopped'}; that turn is left out]\n", dim=True)


def _turn(remote: Remote, body: dict[str, Any]) -> str:
    began, first, text, thinking = time.monotonic(), 0.0, "", False
    for chunk in remote.chat(body):
        delta = chunk["choices"][0]["delta"]
        thought, said = delta.get("reasoning_content", ""), delta.get("content", "")
        if thought or said:
            first = first or time.monotonic()
            _show(thought, dim=True)
            _show("\n\n" * bool(thinking and said) + said)
            text, thinking = text + said, not said
    now, report, sampled = time.monotonic(), chunk["twinkv"], chunk["usage"]["completion_tokens"]
    first = first or now
    figures = (
        f"{report['match']}: cached {report['cached']}, prefilled {report['prefilled']},"
        f" hidden {report['hidden']}; first token {first - began:.2f} s;"
        f" {sampled} tokens at {(sampled - 1) / max(now - first, 1e-3):.1f}/s"
    )
    _show(
        f"\n[{'; '.join(filter(None, [figures, report['reason'], *report['warnings']]))}]\n",
        dim=True,
    )
    return text


def printable(text: str) -> str:
    return _CONTROL.sub("\ufffd", text)


def _show(text: str, dim: bool = False) -> None:
    text = printable(text)
    print(
        f"\x1b[2m{text}\x1b[0m" if dim and text and sys.stdout.isatty() else text,
        end="",
        flush=True,
    )
