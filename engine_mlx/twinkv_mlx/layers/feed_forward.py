"""The kinds of feed-forward part, behind one interface."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from twinkv_common.model import layers as declared
from twinkv_common.model.support import Kind

from ..parallel import Group
from ..weights.modules import Transform, Weights
from .experts import Experts
from .mlp import Mlp

_PARTS: dict[Kind, Callable[[Any, Weights], Transform]] = {Kind.MLP: Mlp, Kind.EXPERTS: Experts}


class FeedForward:
    def __init__(self, spec: declared.FeedForward, weights: Weights, group: Group) -> None:
        self._part = _PARTS[spec.kind](spec, weights)
        self._group = group

    def __call__(self, x: mx.array, tokens: mx.array) -> mx.array:
        """The output for `x [1, count, width]` of `tokens [count]`, added up over the ranks."""
        return self._group.all_reduce(self._part(x))
