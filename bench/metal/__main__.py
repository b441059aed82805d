"""Prints what the MLX engine would ask of Metal, and fails if a target is missed."""

import sys
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import click
from rich import box
from rich.table import Table

from twinkv_common.errors import StartupError
from twinkv_common.model.spec import ModelSpec
from twinkv_mlx.layers.attention_route import Route
from twinkv_server.commands.output import add_row, render
from twinkv_server.settings import Settings

from . import forks, windowed
from .models import MODELS, USUAL_CHIP, mac_limits, model_spec, narrowed, random_engine, working_set
from .shapes import calls_under, has_delta_kernel, routes
from .steps import STEPS, Decoding, decode, decode_with_stock, stock_model

MOST_NODES = {1: 1.0, 4: 1.3, 32: 3.0}  # over mlx-lm's, by the number of streams
MOST_FORK_COST = 1.2
LEAST_CONTEXT = 100_000  # for the 27B in 4 bits, with 8-bit KV, on 32 GB

_ALL_MODELS = [*MODELS, *windowed.MODELS]
_MEMORY_GB = (16, 32, 48, 64)
_FORK_LAYERS = 4  # one period of the model

_PREFACE = """\
These are counts, not speeds. No Metal kernel is timed.
The real scheduler and engine run each model's layers, narrowed and in 4 bits, under a Mac's limits.
A norm, RoPE, fused attention and the delta rule each count as the one node that they are on Metal,
for twinkv and for stock mlx-lm alike. Views, such as reshapes, are nodes too.
"""


class _Cache(NamedTuple):
    tokens: int
    blocks: int = 1
    packed: bool = False


_CACHES = {
    "8k": _Cache(8192),
    "100k": _Cache(100_000),
    "a fork at 100k": _Cache(100_000, blocks=2),
    "8-bit KV at 100k": _Cache(100_000, packed=True),
}


def _table(title: str, *columns: str) -> Table:
    print(title)
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)


def _show(table: Table) -> None:
    print(render(table), end="\n\n", flush=True)


def _steps(model: str, layers: int | None) -> Iterator[str]:
    config = narrowed(MODELS[model], layers)
    stock_module = stock_model(config)
    stock = {streams: decode_with_stock(stock_module, streams) for streams in MOST_NODES}
    table = _table(
        f"{model}: for each token of a stream, with mlx-lm's plain decoding in brackets",
        *("", "streams", "nodes", "over mlx-lm", "at most", "waits", "passes"),
    )

    def report(name: str, streams: int, ours: Decoding, most: float | None = None) -> Iterator[str]:
        theirs = stock[streams]
        ratio = (ours.counts.nodes / ours.tokens) / (theirs.counts.nodes / theirs.tokens)
        add_row(
            table,
            name,
            str(streams),
            f"{ours.counts.nodes / ours.tokens:.0f} ({theirs.counts.nodes / theirs.tokens:.0f})",
            f"{ratio:.2f}",
            str(most or ""),
            f"{ours.counts.waits / ours.tokens:.2f} ({theirs.counts.waits / theirs.tokens:.2f})",
            f"{ours.counts.passes / ours.tokens:.2f} ({theirs.counts.passes / theirs.tokens:.2f})",
        )
        case = f"{model}, {name}, streams {streams}"
        if most and ratio > most:
            yield f"{case}: {ratio:.2f} times mlx-lm's nodes"
        if ours.counts.waits > STEPS or ours.counts.passes > STEPS:
            yield f"{case}: a step takes more than one wait or one pass"

    plain = Settings(parallel=max(MOST_NODES), speculate="off")
    for packed_kv in (False, True):
        spec = model_spec(config, packed_kv=packed_kv)
        limits = mac_limits(spec, plain)
        engine = random_engine(spec, limits)
        for streams, most in MOST_NODES.items():
            if packed_kv:
                yield from report("decode, 8-bit KV", streams, decode(engine, limits, streams))
            else:
                yield from report("decode", streams, decode(engine, limits, streams), most)
    spec = model_spec(config, head=True)
    limits = mac_limits(spec, Settings(parallel=4, speculate="mtp"))
    engine = random_engine(spec, limits)
    for streams, rejects in product((1, 4), (False, True)):
        name = f"the head drafts {limits.draft}, {'none' if rejects else 'all'} accepted"
        yield from report(name, streams, decode(engine, limits, streams, rejects))
    _show(table)


def _windowed_steps(model: str, layers: int | None) -> Iterator[str]:
    config = windowed.narrowed(model, layers)
    spec = model_spec(config)
    limits = mac_limits(spec, Settings(parallel=max(MOST_NODES), speculate="off"))
    engine = random_engine(spec, limits)
    stock = stock_model(config) if model in windowed.IN_MLX_LM else None
    table = _table(
        f"{model}: for each token of a stream, past the window",
        *("streams", "nodes", "mlx-lm's", "over mlx-lm"),
    )
    for streams in MOST_NODES:
        ours = decode(engine, limits, streams, context=windowed.CONTEXT)
        nodes = ours.counts.nodes / ours.tokens
        compared = ["-", "-"]
        if stock is not None:
            theirs = decode_with_stock(stock, streams, windowed.CONTEXT)
            stock_nodes = theirs.counts.nodes / theirs.tokens
            compared = [f"{stock_nodes:.0f}", f"{nodes / stock_nodes:.2f}"]
        add_row(table, str(streams), f"{nodes:.0f}", *compared)
        if ours.counts.waits > STEPS or ours.counts.passes > STEPS:
            yield f"{model}, streams {streams}: a step takes more than one wait or one pass"
    _show(table)


def _shapes(chip: str) -> Iterator[str]:
    table = _table(
        f"Attention at the real shapes on an {chip}, by MLX's dispatch rules."
        " A tiled call is unfused, over a bounded number of scores at a time.",
        *("model", "row", *_CACHES),
    )
    for model, config in MODELS.items():
        limits = mac_limits(model_spec(config, head=True), Settings(), chip=chip)
        for call in calls_under(limits):
            cells = []
            for name, cache in _CACHES.items():
                found = routes(
                    model_spec(config, head=True, packed_kv=cache.packed),
                    call,
                    context=cache.tokens,
                    blocks=cache.blocks,
                    itemsize=limits.itemsize,
                    chip=chip,
                )
                cells.append(", ".join(sorted(route.name.lower() for route in found)))
                can_fuse = cache.blocks == 1 and not cache.packed
                if call.must_be_fused and can_fuse and found != {Route.FUSED}:
                    yield f"{model}, {call.name}, {name}: attention is not fused"
            add_row(table, model, call.name, *cells)
        if not has_delta_kernel(model_spec(config)):
            yield f"{model}: the delta rule has no kernel"
    _show(table)


def _forks() -> Iterator[str]:
    table = _table(
        f"Memory with {forks.FORKS} forks of {forks.PREFIX_TOKENS} tokens, over the prefix's alone."
        f" Each reserves {forks.OWN_TOKENS} more.",
        *("KV", "budgeted", "allocated", "at most"),
    )
    for name, packed_kv in (("16-bit", False), ("8-bit", True)):
        config = narrowed(MODELS["27B"], _FORK_LAYERS)
        cost = forks.fork_cost(model_spec(config, packed_kv=packed_kv))
        add_row(table, name, f"{cost.budgeted:.2f}", f"{cost.allocated:.2f}", str(MOST_FORK_COST))
        if max(cost) > MOST_FORK_COST:
            yield f"forks with {name} KV take {max(cost):.2f} times their prefix"
    _show(table)


def _context(spec: ModelSpec, memory_gb: int, chip: str) -> int:
    """0 if the model is refused."""
    try:
        return mac_limits(spec, Settings(), memory_gb, chip).ctx
    except StartupError:
        return 0


def _contexts(chip: str) -> Iterator[str]:
    table = _table(
        f"The default context on an {chip}, by memory and working set, with no other programs",
        *("model", "weights", "KV"),
        *(f"{gb} GB ({working_set(gb) / 2**30:.1f} GiB)" for gb in _MEMORY_GB),
    )
    weights = ((4, False), (4, True), (6, False), (8, False))
    for model, (bits, head), packed_kv in product(MODELS, weights, (False, True)):
        spec = model_spec(MODELS[model], bits=bits, head=head, packed_kv=packed_kv)
        contexts = [_context(spec, gb, chip) for gb in _MEMORY_GB]
        add_row(
            table,
            model,
            f"{bits}-bit, with the head" if head else f"{bits}-bit",
            "8-bit" if packed_kv else "16-bit",
            *(f"{tokens:,}" if tokens else "-" for tokens in contexts),
        )
    _show(table)
    tokens = _context(model_spec(MODELS["27B"], packed_kv=True), 32, chip)
    if tokens < LEAST_CONTEXT:
        yield f"the 27B with 8-bit KV gets {tokens} tokens on 32 GB"


@click.command(help=__doc__)
@click.option("--model", "models", type=click.Choice(_ALL_MODELS), multiple=True)
@click.option("--layers", type=click.IntRange(min=4), help="Count steps over so many layers only.")
@click.option("--chip", default=USUAL_CHIP, show_default=True, help="It sets the prefill chunk.")
def main(models: tuple[str, ...], layers: int | None, chip: str) -> None:
    print(_PREFACE)
    misses: list[str] = []
    for model in models or _ALL_MODELS:
        if model in MODELS:
            misses += _steps(model, layers)
        else:
            misses += _windowed_steps(model, layers)
    misses += _shapes(chip)
    misses += _forks()
    misses += _contexts(chip)
    for miss in misses:
        print(f"MISSED: {miss}")
    if misses:
        sys.exit(1)
    print("Every target is met.")


if __name__ == "__main__":
    main()
