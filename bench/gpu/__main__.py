"""`python -m bench.gpu`: the time of each step that `make h100` only counts."""

import statistics
import sys
from dataclasses import replace
from functools import partial

import click
import psutil

from twinkv_common.errors import StartupError
from twinkv_common.model.sizing import size_for
from twinkv_jax.device import find_device, keep_compiled_programs
from twinkv_jax.workspace import measure_workspace
from twinkv_server.paths import cache_dir

from ..h100.models import FORMATS, MODELS, model_spec
from ..h100.steps import KINDS, LANES, STEPS, Step
from .driver import Driver
from .trace import kernel_times

_ROUNDS = 3
_STEPS_IN_A_ROUND = {"decode": 30, "verify": 30, "prefill": 3}
_LISTED_KERNELS = 20


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--model", default="27B", type=click.Choice(list(MODELS), case_sensitive=False))
@click.option(
    "--format",
    "weights",
    type=click.Choice(FORMATS, case_sensitive=False),
    help="By default fp8, or the model's only one.",
)
@click.option(
    "--step", "kinds", multiple=True, default=KINDS, type=click.Choice(KINDS, case_sensitive=False)
)
@click.option("--layers", type=click.IntRange(4), help="Only so many, for a quick look.")
@click.option("--kernels", is_flag=True, help="List the costliest kernels of each step.")
def main(
    model: str, weights: str | None, kinds: tuple[str, ...], layers: int | None, kernels: bool
) -> None:
    """Time twinkv's steps on this machine's NVIDIA GPU, with random weights."""
    formats = MODELS[model].formats
    weights = weights or ("fp8" if "fp8" in formats else formats[0])
    if weights not in formats:
        raise click.BadParameter(f"{model} has {', '.join(formats)}", param_hint="--format")
    device = find_device(psutil.virtual_memory().available)
    if device.kind != "cuda":
        sys.exit("there is no CUDA device: see `twinkv doctor`, or count the steps with make h100")
    keep_compiled_programs(cache_dir() / "jax")
    spec = replace(model_spec(model, weights, layers), random_weights=True)
    limits_on = partial(size_for, spec, lanes=LANES, speculate="auto", tp_size=MODELS[model].cards)
    try:
        workspace = measure_workspace(spec, limits_on(device.reserving(0)))
        limits = limits_on(device.reserving(workspace))
    except StartupError as error:
        sys.exit(str(error))
    driver = Driver(spec, limits)
    print(f"{model} in {weights} on the {device.name}: the median of {_ROUNDS} rounds")
    for step in STEPS:
        if step.kind in kinds:
            _report(driver, step, kernels)


def _report(driver: Driver, step: Step, kernels: bool) -> None:
    if not driver.holds(step):
        print(f"{step.name:20} not run, as the cache is too small")
        return
    driver.prepare(step)
    driver.run(2)  # this compiles
    count = _STEPS_IN_A_ROUND[step.kind]
    seconds = statistics.median(driver.run(count) for _ in range(_ROUNDS))
    print(f"{step.name:20}{1000 * seconds:8.2f} ms", flush=True)
    if kernels:
        for kernel in kernel_times(lambda: driver.run(count))[:_LISTED_KERNELS]:
            each = f"{kernel.launches / count:6.1f} x {1e6 * kernel.seconds / kernel.launches:7.1f}"
            print(f"    {each} us  {kernel.name}")


if __name__ == "__main__":
    main()
