"""What a grammar costs in decode speed: `python -m bench.mask`."""

import argparse
import statistics
import sys
import time
from typing import Any

from tests.support.models import SMOLLM2
from tests.support.serving import serving, user

_ENTRY = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "people", "schema": {"type": "array", "items": _ENTRY, "minItems": 50}},
}


def tokens_per_second(server: Any, tokens: int, **options: Any) -> float:
    never_stop = dict.fromkeys(map(str, server.service.model.stop_tokens), -100)
    question, times = user("List fifty people as JSON."), []
    for chunk in server.chat(
        question, stream=True, max_tokens=tokens, logit_bias=never_stop, **options
    ):
        if chunk.choices[0].delta.content:
            times.append(time.perf_counter())
    return float(chunk.usage.completion_tokens - 1) / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM2)
    parser.add_argument("--backend", default="jax")
    parser.add_argument("--tokens", type=int, default=40)
    flags = parser.parse_args()
    with serving(
        flags.model, "--backend", flags.backend, "--ctx", 512, "--speculate", "off"
    ) as server:
        ratios = []
        for _ in range(7):
            free = tokens_per_second(server, flags.tokens)
            masked = tokens_per_second(server, flags.tokens, response_format=_FORMAT)
            print(f"free {free:.1f}/s, masked {masked:.1f}/s", flush=True)
            ratios.append(masked / free)
    median = statistics.median(ratios)
    print(f"masked over free: median {median:.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")
    sys.exit(0 if median > 0.9 else "a target was missed")


if __name__ == "__main__":
    main()
