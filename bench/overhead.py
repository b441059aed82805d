"""What the core and the server add to a warm request of 30,000 tokens: `python -m bench.overhead`.

The engine is the tests' fake, which costs next to nothing. The time is that of the whole HTTP
exchange, so it includes the client.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx

from tests.support.models import stand_in_model
from tests.support.serving import scripted
from twinkv_server.commands.bench.trace import REMINDER, filler

_TARGET_MS = 50


def warm_turns(server: Any, drop_reminders: bool) -> tuple[list[float], int, int]:
    """Milliseconds for each of 20 turns past 30,000 tokens, and the last one's size."""
    tokenizer = server.service.model.tokenizer
    messages: list[dict[str, str]] = []
    times: list[float] = []
    size = 0
    with httpx.Client(base_url=server.url) as client:
        while len(times) < 20:
            warm = size >= 30_000
            text = "Go on." if warm else filler(500, size, lambda text: len(tokenizer.encode(text)))
            request = {"messages": [*messages, {"role": "user", "content": text + REMINDER}]}
            body = json.dumps(request | {"max_tokens": 1})
            began = time.perf_counter()
            response = client.post("/v1/chat/completions", content=body).json()
            if warm:
                times.append(1000 * (time.perf_counter() - began))
                assert response["twinkv"]["cached"] >= 30_000, response
            size = response["usage"]["prompt_tokens"]
            messages.append(
                {"role": "user", "content": text + ("" if drop_reminders else REMINDER)}
            )
            messages.append(response["choices"][0]["message"])
    return times, size, len(messages)


def main() -> None:
    met = True
    for name, history in [("smollm2", "live"), ("smollm2", "exact"), ("qwen3_5_nothink", "live")]:
        with tempfile.TemporaryDirectory() as folder:
            model = stand_in_model(Path(folder), name)
            with scripted("--history", history, model=model) as server:
                times, size, count = warm_turns(server, drop_reminders=history == "live")
                median, copied = statistics.median(times), server.engine.copied_tokens
                print(
                    f"{name} template, --history {history}: {size} tokens in {count} messages,"
                    f" median {median:.1f} ms, worst {max(times):.1f} ms, {copied} KV tokens copied"
                )
                met &= median < _TARGET_MS and not copied
    sys.exit(0 if met else "a target was missed")


if __name__ == "__main__":
    main()
