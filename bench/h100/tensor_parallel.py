"""Compiles Hopper's steps for a host of eight cards, and finds what they exchange."""

import math
from dataclasses import replace

from twinkv_common.engine import Row
from twinkv_common.model.layers import CompressedAttention, MlpAndExperts
from twinkv_common.model.sizing import size_for
from twinkv_common.model.spec import ModelSpec
from twinkv_jax.dry_run import DryEngine
from twinkv_jax.kernels import Kernels
from twinkv_jax.kernels.cuda.trials import KERNELS

from . import hlo
from .steps import DEVICE, SAMPLING
from .target import CARDS, devices

_COLLECTIVES = ("all-", "collective-", "reduce-scatter")


def stray_exchanges(spec: ModelSpec) -> list[str]:
    """In a decode step and a chunk, any but those of activations, logits and chosen rows."""
    spec = replace(spec, layers=tuple(dict.fromkeys(spec.layers)))  # one of each sort
    limits = size_for(spec, DEVICE, lanes=1, speculate="auto", tp_size=CARDS)
    kernels = Kernels.plain_gpu(limits).with_hopper(frozenset(KERNELS), spec)
    engine = DryEngine(spec, limits, kernels, devices())
    engine.start(lanes=1, context=8192, settings=SAMPLING)
    engine.step([Row(0, [0], sample=True)])
    engine.step([Row(0, [0] * limits.chunk, sample=True)])

    expected = {
        ("all-reduce", spec.width),
        ("all-reduce", limits.chunk * spec.width),
        ("all-gather", spec.vocab),
    }
    for layer in spec.layers:
        if isinstance(layer.mixer, CompressedAttention) and layer.mixer.indexer:
            expected.add(("all-gather", limits.chunk * layer.mixer.indexer.top_k))
        if isinstance(layer.feed_forward, MlpAndExperts):  # XLA joins a decode's two sums
            expected.add(("all-reduce", 2 * spec.width))
    found = set()
    for call in engine.mesh.distinct_calls():
        for computation in hlo.parse(call.lower().compile().as_text()).computations.values():
            for each in computation.instructions.values():
                if each.opcode.startswith(_COLLECTIVES) and not each.opcode.endswith("-done"):
                    kind = each.opcode.removesuffix("-start")
                    found.add((kind, math.prod(each.results[-1].shape)))
    return [
        f"{kind} of {size} numbers is {'stray' if (kind, size) in found else 'missing'}"
        for kind, size in sorted(found ^ expected)
    ]
