"""Decode speed with drafts against without: `python -m bench.speculation`."""

import argparse
import statistics
import sys
import time
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tests.support.models import SMOLLM2
from tests.support.serving import serving
from twinkv_server.commands.bench import trace

_CODE = "".join(Path(trace.__file__).read_text().splitlines(keepends=True)[:30])
_EDIT = f"# The file:\n{_CODE}\n# The same file, with `filler` renamed to `padding`:\n{_CODE[:60]}"
_PROSE = (
    "<|im_start|>user\nWrite a story about a lighthouse keeper.<|im_end|>\n<|im_start|>assistant\n"
)


def decode(server: Any, prompt: str, tokens: int, **options: Any) -> tuple[float, dict[str, Any]]:
    """Tokens a second after the first, and the report."""
    never_stop = dict.fromkeys(map(str, server.service.model.stop_tokens), -100)
    chunks = server.client.completions.create(
        model="any", prompt=prompt, max_tokens=tokens, stream=True, logit_bias=never_stop, **options
    )
    timed = [(time.perf_counter(), chunk) for chunk in chunks]
    return (tokens - 1) / (timed[-1][0] - timed[0][0]), timed[-1][1].twinkv


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM2)
    parser.add_argument("--backend", default="jax")
    flags = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)  # the client, on /v1/completions
    with ExitStack() as stack:
        shared = (
            "--backend",
            flags.backend,
            "--ctx",
            1024,
            "--parallel",
            1,
            "--cache-memory",
            "256MiB",
        )
        servers = {
            mode: stack.enter_context(serving(flags.model, *shared, "--speculate", mode))
            for mode in ("off", "ngram", "auto")
        }
        met = True
        for name, prompt, mode, temperature, target in [
            ("edit", _EDIT, "ngram", 0, 1.8),
            ("prose", _PROSE, "auto", 0.7, 0.95),
        ]:
            ratios, drafted, accepted = [], 0, 0
            for seed in range(5):
                (plain, _), (speed, report) = (
                    decode(servers[m], prompt, 150, temperature=temperature, seed=seed)
                    for m in ("off", mode)
                )
                ratios.append(speed / plain)
                drafted, accepted = drafted + report["drafted"], accepted + report["accepted"]
            median = statistics.median(ratios)
            print(
                f"{name}, {mode} over off ({plain:.1f} tokens/s): median {median:.2f},"
                f" from {min(ratios):.2f}"
                f" to {max(ratios):.2f}; {accepted} of {drafted} drafted tokens accepted",
                flush=True,
            )
            met &= median >= target
    sys.exit(0 if met else "a target was missed")


if __name__ == "__main__":
    main()
