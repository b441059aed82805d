"""The kinds of feed-forward part, behind one interface."""

from collections.abc import Callable

import mlx.core as mx

from twinkv_common.model import layers as declared

from ..parallel import Group
from ..weights.modules import Weights
from .experts import Experts
from .mlp import Mlp
from .mlp_and_experts import MlpAndExperts


class FeedForward:
    def __init__(self, spec: declared.FeedForward, weights: Weights, group: Group) -> None:
        self._forward: Callable[[mx.array, mx.array], mx.array]
        if isinstance(spec, declared.MlpAndExperts):
            self._forward = MlpAndExperts(spec, weights, group)
        elif isinstance(spec, declared.Experts):
            experts = Experts(spec, weights)
            self._forward = lambda x, tokens: group.all_reduce(experts(x, tokens))
        else:
            mlp = Mlp(spec, weights)
            self._forward = lambda x, tokens: group.all_reduce(mlp(x))

    def __call__(self, x: mx.array, tokens: mx.array) -> mx.array:
        """The output for `x [1, count, width]` of `tokens [count]`, added up over the ranks."""
        return self._forward(x, tokens)
