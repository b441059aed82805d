"""Steady decoding, counted: twinkv's scheduler and engine, and stock mlx-lm's generators."""

from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.utils import _get_classes, quantize_model

from twinkv_common.cache.prompt import Prompt
from twinkv_common.engine import Engine, Sampling
from twinkv_common.model.sizing import Limits
from twinkv_common.scheduling.job import Job
from twinkv_common.scheduling.scheduler import Scheduler
from twinkv_mlx.model import Model

from .counting import Counts, counting
from .graphs import as_on_metal
from .models import BITS, GROUP, Config

STEPS = 2  # that are counted
_LEAD_IN_TOKENS = 2  # By then each stream decodes, and the steps overlap as they will go on to.
_CONTEXT = 2  # the tokens of the shortest prompt
_REPLY_TOKENS = 100  # No reply gets so far.


class Decoding(NamedTuple):
    """What `STEPS` steps took."""

    counts: Counts
    tokens: float  # that each stream gained


@as_on_metal()
def decode(
    engine: Engine, limits: Limits, streams: int, rejects: bool = False, context: int = _CONTEXT
) -> Decoding:
    """With `rejects`, a bias makes each sample differ from the head's draft."""
    engine.reset()
    scheduler = Scheduler(engine, limits)
    sampling = Sampling(temperature=0, logit_bias={1: 1.0} if rejects else {})
    jobs = [Job(Prompt(prompt), sampling, _REPLY_TOKENS) for prompt in _prompts(streams, context)]
    for job in jobs:
        scheduler.submit(job)
    while any(len(job.reply) < _LEAD_IN_TOKENS for job in jobs):
        scheduler.tick()
    before = sum(len(job.reply) for job in jobs)
    with counting(Model, "forward") as counts:
        for _ in range(STEPS):
            scheduler.tick()
    return Decoding(counts, (sum(len(job.reply) for job in jobs) - before) / streams)


def stock_model(config: Config) -> Any:
    """With random weights, in the types that mlx-lm's converter would give it."""
    model_class, arguments_class = _get_classes(dict(config))
    model = model_class(arguments_class.from_dict(config))
    model.set_dtype(mx.bfloat16)
    with redirect_stdout(None):
        model, _ = quantize_model(model, dict(config), GROUP, BITS)
    model.eval()
    mx.eval(model.parameters())
    return model


@as_on_metal()
def decode_with_stock(model: Any, streams: int, context: int = _CONTEXT) -> Decoding:
    """One stream goes through `generate_step`, which has no padding to mask."""
    prompts = _prompts(streams, context)
    step: Callable[[], object]
    if streams == 1:
        step = partial(next, generate_step(mx.array(prompts[0]), model, max_tokens=_REPLY_TOKENS))
    else:
        generator = BatchGenerator(model, max_tokens=_REPLY_TOKENS, prefill_batch_size=streams)
        generator.insert(prompts)
        step = generator.next_generated
    for _ in range(_LEAD_IN_TOKENS):
        step()
    with counting(type(model), "__call__") as counts:
        for _ in range(STEPS):
            step()
    return Decoding(counts, STEPS)


def _prompts(streams: int, shortest: int) -> list[list[int]]:
    """They share no prefix, and differ in length."""
    return [[1 + stream] * (shortest + stream % 2) for stream in range(streams)]
