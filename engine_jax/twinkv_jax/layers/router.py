"""The router of a mixture of experts."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from twinkv_common.model.layers import Experts, Scoring
from twinkv_common.model.layers.router import SCORE_EPS

from ..kernels import Kernels
from ..weights.packed import Tensors
from .linear import linear

_SCORES: dict[Scoring, Callable[[Array], Array]] = {
    "softmax": jax.nn.softmax,
    "softmax_of_chosen": lambda logits: logits,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": lambda logits: jnp.sqrt(jax.nn.softplus(logits)),
}


class Choice(NamedTuple):
    """Each is `[tokens, active]`, where the tokens of all the rows are in one axis."""

    experts: Array
    weights: Array


def choose(spec: Experts, kernels: Kernels, weights: Tensors, x: Array, tokens: Array) -> Choice:
    router = spec.router
    logits = linear(kernels, weights, router.name, x.reshape(-1, spec.width))
    scores = _SCORES[router.scoring](logits)
    if router.hashed_vocab:
        experts = weights[f"{router.name}.tid2eid"][tokens.reshape(-1)]
        chosen = jnp.take_along_axis(scores, experts, -1)
    elif router.selection_bias:
        bias = weights[f"{router.name}.e_score_correction_bias"]
        _, experts = lax.top_k(scores + bias, spec.active)
        chosen = jnp.take_along_axis(scores, experts, -1)
    else:
        chosen, experts = lax.top_k(scores, spec.active)

    if router.scoring == "softmax_of_chosen":
        chosen = jax.nn.softmax(chosen)
    elif router.renormalised:
        total = chosen.sum(-1, keepdims=True)
        if router.scoring != "softmax":
            total += SCORE_EPS
        chosen /= total
    if router.scale != 1:
        chosen *= router.scale
    return Choice(experts, chosen)
