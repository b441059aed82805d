"""`make test-device`: checks the engine on this machine's GPU, and prints a report for a bug."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from tests.support.device_configs import FORMATS
from tests.support.models import HYBRID
from tests.support.serving import COMMAND

SUITES = ("contract", "chained_steps", "parity", "drafts_and_slides", "sampling", "quantization")
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=line"]
PRINT_BACKEND = """
from twinkv_server.paths import cache_dir
from twinkv_server.runtime.backends import select_backend
backend = select_backend("auto", cache_dir())
print(backend.name, backend.device.kind)
"""


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("model", required=False)
@click.option("--allow-cpu", is_flag=True, help="run even with no GPU")
@click.option("--only", default="prefill-512,prefill-2k,decode,decode-4k,streams-4,agent")
@click.option(
    "--format",
    "formats",
    type=click.Choice(list(FORMATS), case_sensitive=False),
    multiple=True,
    help="of the random weights; repeatable (default: all)",
)
def main(model, allow_cpu, only, formats):
    """Check the engine on this machine's GPU. MODEL is for the benchmark (default: SmolLM2)."""
    backend, kind = subprocess.check_output(
        [sys.executable, "-c", PRINT_BACKEND], text=True
    ).split()
    if kind == "cpu" and not allow_cpu:
        sys.exit("there is no Metal or CUDA device: see `twinkv doctor`, or pass ARGS=--allow-cpu")
    suites = [f"tests/engines/test_{name}.py" for name in SUITES]
    print(f"## twinkv on {kind}, with {backend}")
    with tempfile.TemporaryDirectory() as out:
        bench = ["--only", only, "--out", out]
        if model:
            bench.append(model)
        steps = {
            "Machine": [*COMMAND, "doctor"],
            "Contract": [*PYTEST, "-k", backend, *suites],
            "Probe": [*COMMAND, "probe", HYBRID, "--speculate", "mtp", "--dtype", "float32"],
            "Benchmark": [*COMMAND, "bench", *bench],
        }
        if kind == "cuda":
            steps["Whole models"] = [
                *PYTEST,
                "-m",
                "slow",
                "tests/engines/cuda/test_whole_models.py",
            ]
        if backend == "jax":
            steps["Kernels"] = [sys.executable, "-m", "tests.device_kernels", *formats]
            steps["Speed"] = [sys.executable, "-m", "tests.device_speed", *formats]
        passed = [run_step(name, arguments) for name, arguments in steps.items()]
    sys.exit(0 if all(passed) else 1)


def run_step(name, arguments):
    """Each step has a process of its own, since JAX keeps the GPU's memory until it ends."""
    print(f"{name}...", file=sys.stderr)
    env = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    result = subprocess.run(arguments, capture_output=True, text=True, check=False, env=env)
    status = "ok"
    text = result.stdout
    if result.returncode:
        status = "FAILED"
        text += result.stderr[-2000:]
    text = text.replace(os.getcwd(), ".").replace(str(Path.home()), "~").strip()
    print(f"\n### {name}: {status}\n\n```\n{text}\n```", flush=True)
    return result.returncode == 0


if __name__ == "__main__":
    main()
