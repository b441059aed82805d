"""Copies parts of one sequence to another, with the keys rotated to their new places."""

from collections.abc import Sequence

import mlx.core as mx

from twinkv_common.model.layers import Attention
from twinkv_common.model.spec import ModelSpec

from .cache.block import Run
from .cache.sequence import KvBuffer
from .layers.kv_format import KvFormat

SLIDE_TOKENS = 4096  # the most that are moved at once, since the rotation works in float32


def slide_into(
    target: KvBuffer, source: KvBuffer, ranges: Sequence[range], spec: ModelSpec
) -> None:
    """Append these ranges of the source to the target. It waits for the device."""
    formats = []
    for index, layer in enumerate(spec.all_layers):
        assert isinstance(layer.mixer, Attention)
        if layer.mixer.kv_layer is None:
            formats.append(KvFormat(layer.mixer, index))
    runs = [
        run
        for kept in ranges
        for start in kept[::SLIDE_TOKENS]
        for run in source.runs(range(start, min(start + SLIDE_TOKENS, kept.stop)))
    ]
    for run in runs:
        for kv_format in formats:
            _append(target, kv_format, run)
            mx.eval(target.written_arrays())
        target.length += len(run.positions)


def _append(target: KvBuffer, kv_format: KvFormat, run: Run) -> None:
    for key, tokens in kv_format.moved(run, target.length - run.positions.start).items():
        target.write(key, target.length, tokens)
