"""Compiles each step for an H100, prints what it does, and fails past the budgets."""

import math
import sys
from collections import Counter as Tally
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import NamedTuple

import click
import jax

from twinkv_common.model.sizing import show_bytes
from twinkv_common.model.spec import ModelSpec
from twinkv_jax.dry_run import Call
from twinkv_jax.workspace import Memory, step_bytes

from . import hlo
from .counting import Cost, Counter
from .models import FORMATS, MODELS, model_spec
from .steps import KINDS, STEPS, AbstractEngine, Step
from .target import BYTES_PER_SECOND, CARDS, MEMORY_BYTES
from .tensor_parallel import stray_exchanges

_KINDS = (*KINDS, "tensor-parallel")

_MOST_BYTES = 1.25  # times the least, for a model on one card
_MOST_KERNELS_IN_27B = {"decode": 1200, "prefill": 4000}

# The model of a step's time.
_FLOPS_PER_SECOND = 600e12
_KERNEL_SECONDS = 2e-6
_WAIT_SECONDS = 20e-6

_COLUMNS = "{:40} {:>8} {:>6} {:>8} {:>8} {:>8} {:>10} {:>16} {:>11}"


class Compiled(NamedTuple):
    name: str
    text: str
    module: hlo.Module
    memory: Memory


class Outcome(NamedTuple):
    compiled: list[tuple[Compiled, int]]  # and how often each is called
    programs: int
    cost: Cost
    temporary_bytes: int


class Compiler:
    """Compiles each program of one engine once."""

    def __init__(self) -> None:
        self._compiled: dict[Hashable, Compiled] = {}

    def programs(self, calls: list[Call]) -> Iterator[tuple[Compiled, int]]:
        """Each distinct program, and how often it is called."""
        by_signature = {call.signature: call for call in calls}
        for signature, times in Tally(call.signature for call in calls).items():
            if signature not in self._compiled:
                call = by_signature[signature]
                compiled = call.lower().compile()
                text = compiled.as_text()
                self._compiled[signature] = Compiled(
                    name=call.jitted.__name__,
                    text=text,
                    module=hlo.parse(text),
                    memory=Memory.of(compiled),
                )
            yield self._compiled[signature], times


def _count(engine: AbstractEngine, compiler: Compiler, step: Step) -> Outcome:
    recorded = engine.record(step)
    compiled = list(compiler.programs(recorded.calls))
    cost = Cost(host_waits=recorded.host_waits)
    for each, times in compiled:
        cost += Counter(each.module, engine.load(step, each.name)).total() * times
    return Outcome(
        compiled=compiled,
        programs=len(recorded.calls),
        cost=cost,
        temporary_bytes=step_bytes([each.memory for each, times in compiled for _ in range(times)]),
    )


def _print_row(name: str, engine: AbstractEngine, step: Step, outcome: Outcome) -> None:
    cost = outcome.cost
    seconds = max(cost.nbytes / BYTES_PER_SECOND, engine.flops(step) / _FLOPS_PER_SECOND)
    seconds += cost.kernels * _KERNEL_SECONDS + cost.host_waits * _WAIT_SECONDS
    row = _COLUMNS.format(
        name,
        outcome.programs,
        cost.host_waits,
        cost.kernels,
        f"{cost.nbytes / 1e9:.1f}",
        f"{cost.derived_bytes / 1e9:.1f}",
        f"{cost.nbytes / engine.least_bytes(step):.2f}",
        f"{outcome.temporary_bytes >> 20} of {engine.workspace_bytes >> 20}",
        f"{1000 * seconds:.1f}",
    )
    print(row, flush=True)


def _misses(model: str, engine: AbstractEngine, step: Step, outcome: Outcome) -> Iterator[str]:
    cost = outcome.cost
    if step.kind != "prefill":
        if cost.host_waits > 1:
            yield f"{cost.host_waits} host waits"
        ratio = cost.nbytes / engine.least_bytes(step)
        if ratio > _MOST_BYTES and engine.limits.tp_size == 1:
            yield f"{ratio:.2f} times the least bytes"
    if model == "27B" and cost.kernels > _MOST_KERNELS_IN_27B.get(step.kind, math.inf):
        yield f"{cost.kernels} kernels"
    if outcome.temporary_bytes > engine.workspace_bytes:
        yield f"{outcome.temporary_bytes >> 20} MiB of temporaries"
    if engine.resident_bytes + outcome.temporary_bytes > MEMORY_BYTES:
        yield f"{show_bytes(engine.resident_bytes + outcome.temporary_bytes)} on a card"


def _check_exchanges(name: str, spec: ModelSpec) -> list[str]:
    strays = stray_exchanges(spec)
    print(f"{name}: {'; '.join(strays) or 'only activations and logits are exchanged'}")
    return [f"{name}: {stray}" for stray in strays]


def _print_largest(engine: AbstractEngine, step: Step, outcome: Outcome) -> None:
    for each, times in outcome.compiled:
        counter = Counter(each.module, engine.load(step, each.name))
        for instruction, cost in counter.by_instruction():
            if cost.nbytes * times > engine.least_bytes(step) / 100:
                shapes = [result.shape for result in instruction.results][:2]
                print(f"    {times} x {cost.nbytes / 1e6:9.1f} MB  {instruction.name} {shapes}")


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--model",
    "models",
    multiple=True,
    default=list(MODELS),
    type=click.Choice(list(MODELS), case_sensitive=False),
)
@click.option(
    "--format",
    "formats",
    multiple=True,
    default=list(FORMATS),
    type=click.Choice(list(FORMATS), case_sensitive=False),
)
@click.option(
    "--step",
    "kinds",
    multiple=True,
    default=_KINDS,
    type=click.Choice(_KINDS, case_sensitive=False),
)
@click.option("--rows", type=click.Choice([1, 32]))
@click.option(
    "--layers", type=click.IntRange(4), help="Only so many, for a quick look. It has no budgets."
)
@click.option(
    "--fallback", is_flag=True, help="Compile the path of other cards. It has no budgets."
)
@click.option("--largest", is_flag=True, help="List what moves over 1% of a step's least bytes.")
@click.option(
    "--dump", type=click.Path(file_okay=False, path_type=Path), help="A folder for the HLO."
)
def main(
    models: tuple[str, ...],
    formats: tuple[str, ...],
    kinds: tuple[str, ...],
    rows: int | None,
    layers: int | None,
    fallback: bool,
    largest: bool,
    dump: Path | None,
) -> None:
    """Compile twinkv's steps for an H100, with no GPU. With no choice, all of them."""
    steps = [step for step in STEPS if step.kind in kinds and rows in (None, step.rows)]
    chosen = [(name, each) for name in models for each in MODELS[name].formats if each in formats]
    if not chosen:
        offered = "; ".join(f"{name} has {', '.join(MODELS[name].formats)}" for name in models)
        raise click.BadParameter(offered, param_hint="--format")
    if dump:
        dump = dump.expanduser()
        try:
            dump.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise click.BadParameter(str(error), param_hint="--dump") from error
    print(f"Compiled by jax {jax.__version__}, with no autotuning. Nothing has run.")
    print("'Derived' is the part that comes from kernels' grids. The time is a model.")
    heads = (
        "programs",
        "waits",
        "kernels",
        "GB",
        "derived",
        "over least",
        "temporaries MiB",
        "modelled ms",
    )
    print(_COLUMNS.format("", *heads))
    missed = []
    for model, weights in chosen:
        name = f"{model} {weights}"
        spec = model_spec(model, weights, layers)
        engine = AbstractEngine(spec, MODELS[model].cards, hopper=not fallback)
        compiler = Compiler()
        limits = engine.default_limits
        print(
            f"{name} starts with {limits.lanes} lanes, a context of {limits.ctx} tokens"
            f" and a cache of {limits.cache_tokens}, in {limits.tp_size} x"
            f" {show_bytes(engine.resident_bytes)}"
        )
        for step in steps:
            outcome = _count(engine, compiler, step)
            _print_row(f"{name} {step.name}", engine, step, outcome)
            misses = _misses(model, engine, step, outcome)
            missed += [f"{name} {step.name}: {miss}" for miss in misses]
            if largest:
                _print_largest(engine, step, outcome)
            if dump:
                path = dump / f"{model}-{weights}-{step.kind}-{step.rows}.hlo"
                path.write_text("\n".join(each.text for each, _ in outcome.compiled))
        if "tensor-parallel" in kinds and not fallback:
            missed += _check_exchanges(f"{name} on {CARDS} cards", spec)
    if missed and not fallback and not layers:
        sys.exit("past the budgets:\n  " + "\n  ".join(missed))


if __name__ == "__main__":
    main()
