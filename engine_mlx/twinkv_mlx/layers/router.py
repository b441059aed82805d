"""The router of a mixture of experts."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from twinkv_common.model import layers as declared
from twinkv_common.model.layers.router import SCORE_EPS

from ..weights.modules import Weights

_SCORES: dict[declared.Scoring, Callable[[mx.array], mx.array]] = {
    "softmax": lambda logits: mx.softmax(logits, axis=-1, precise=True),
    "softmax_of_chosen": lambda logits: logits,
    "sigmoid": mx.sigmoid,
    "sqrtsoftplus": mx.compile(lambda logits: mx.sqrt(mx.logaddexp(logits, 0)), shapeless=True),
}


class Choice(NamedTuple):
    """Each is `[1, tokens, active]`."""

    experts: mx.array
    weights: mx.array  # in the model's type


class Router:
    def __init__(self, experts: declared.Experts, weights: Weights) -> None:
        self._spec = spec = experts.router
        self._active = experts.active
        self._linear = weights.linear(spec.name)  # a float32 matrix makes its product float32
        if spec.hashed_vocab:
            self._table = weights.tensor(f"{spec.name}.tid2eid")
        if spec.selection_bias:
            self._selection_bias = weights.tensor(f"{spec.name}.e_score_correction_bias")

    def __call__(self, x: mx.array, tokens: mx.array) -> Choice:
        spec = self._spec
        scores = _SCORES[spec.scoring](self._linear(x))
        experts = self._choose(scores, tokens)
        chosen = mx.take_along_axis(scores, experts, axis=-1)
        if spec.scoring == "softmax_of_chosen":
            chosen = mx.softmax(chosen, axis=-1, precise=True)
        elif spec.renormalised:
            total = chosen.sum(axis=-1, keepdims=True)
            if spec.scoring != "softmax":
                total = total + SCORE_EPS
            chosen = chosen / total
        if spec.scale != 1:
            chosen = chosen * spec.scale
        return Choice(experts, chosen.astype(x.dtype))

    def _choose(self, scores: mx.array, tokens: mx.array) -> mx.array:
        if self._spec.hashed_vocab:
            return self._table[tokens][None]
        if self._spec.selection_bias:
            scores = scores + self._selection_bias
        return mx.argpartition(scores, kth=-self._active, axis=-1)[..., -self._active :]
