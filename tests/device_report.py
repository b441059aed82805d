"""`make test-device`: checks the engine on this machine's GPU, and prints a report for a bug."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.models import HYBRID
from tests.support.serving import COMMAND

SUITES = ("contract", "parity", "drafts_and_slides", "sampling", "quantization")
WHICH = """
from twinkv_server.backends import select_backend
from twinkv_server.paths import cache_dir
backend = select_backend("auto", cache_dir())
print(backend.name, backend.device.kind)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="for the benchmark (default: SmolLM2)")
    parser.add_argument("--allow-cpu", action="store_true", help="run even with no GPU")
    parser.add_argument("--only", default="prefill-512,prefill-2k,decode,decode-4k,streams-4,agent")
    flags = parser.parse_args()
    # Each step has a process of its own, since JAX keeps the GPU's memory until it ends.
    backend, kind = subprocess.check_output([sys.executable, "-c", WHICH], text=True).split()
    if kind == "cpu" and not flags.allow_cpu:
        sys.exit("there is no Metal or CUDA device: see `twinkv doctor`, or pass ARGS=--allow-cpu")
    suites = [f"tests/engines/test_{name}.py" for name in SUITES]
    failed = False
    print(f"## twinkv on {kind}, with {backend}")
    with tempfile.TemporaryDirectory() as out:
        bench = [*filter(None, [flags.model]), "--only", flags.only, "--out", out]
        steps = {
            "Machine": [*COMMAND, "doctor"],
            "Contract": [sys.executable, "-m", "pytest", "-q", "--tb=line", "-k", backend, *suites],
            "Probe": [*COMMAND, "probe", HYBRID, "--speculate", "mtp", "--dtype", "float32"],
            "Benchmark": [*COMMAND, "bench", *bench],
        }
        for name, arguments in steps.items():
            print(f"{name}...", file=sys.stderr)
            env = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
            result = subprocess.run(arguments, capture_output=True, text=True, check=False, env=env)
            text = result.stdout + result.stderr[-2000:] * bool(result.returncode)
            text = text.replace(os.getcwd(), ".").replace(str(Path.home()), "~").strip()
            print(
                f"\n### {name}: {'FAILED' if result.returncode else 'ok'}\n\n```\n{text}\n```",
                flush=True,
            )
            failed |= bool(result.returncode)
    sys.exit(failed)


if __name__ == "__main__":
    main()
