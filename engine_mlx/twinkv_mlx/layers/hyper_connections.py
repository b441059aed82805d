"""Hyper-connections. A token's streams lie end to end, as `[1, tokens, streams * width]`."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx

from twinkv_common.model import layers as declared

from ..weights.modules import Transform, Weights

# From `x`: the input of a layer's part, and the function that takes its output to the next `x`.
Connection = Callable[[mx.array], tuple[mx.array, Transform]]


def connection(spec: declared.HyperConnection | None, weights: Weights) -> Connection:
    if spec is None:
        return lambda x: (x, partial(mx.add, x))
    return HyperConnection(spec, weights)


def collapse(spec: declared.HyperHead | None, weights: Weights) -> Transform:
    """Gives one vector for each token. A model with one stream has no head, and needs none."""
    if spec is None:
        return lambda x: x
    return HyperHead(spec, weights)


class HyperConnection:
    def __init__(self, spec: declared.HyperConnection, weights: Weights) -> None:
        # This is private to mlx-lm, so a branch that lacks it must still run the other models.
        from mlx_lm.models.deepseek_v41 import _sinkhorn

        self._sinkhorn = _sinkhorn
        self._spec = spec
        n = spec.streams
        own = weights.under(spec.name)
        scales = own.tensor("scale")[mx.array([0] * n + [1] * n + [2] * n * n)]
        self._gates = _Gates(own.tensor("fn"), scales, own.tensor("base"), spec.norm_eps)
        self._eps = mx.array([spec.eps], mx.float32)

    def __call__(self, x: mx.array) -> tuple[mx.array, Transform]:
        n = self._spec.streams
        wide = x.astype(mx.float32)
        pre, post, comb = mx.split(self._gates(wide), [n, 2 * n], axis=-1)
        comb = mx.softmax(comb.reshape(-1, n, n), axis=-1) + self._eps
        # On Metal this is one kernel for all the rounds. `mx.compile` cannot fuse their sums.
        comb = self._sinkhorn(comb, iters=self._spec.rounds, eps=self._eps)
        streams = wide.reshape(-1, n, self._spec.width)

        def merge(output: mx.array) -> mx.array:
            added = mx.sigmoid(post).reshape(-1, n, 1) * output.swapaxes(0, 1)
            merged = mx.addmm(added, comb.swapaxes(1, 2), streams, beta=2.0)
            return merged.astype(x.dtype).reshape(x.shape)

        return _weighted_sum(mx.sigmoid(pre) + self._eps, streams).astype(x.dtype), merge


class HyperHead:
    def __init__(self, spec: declared.HyperHead, weights: Weights) -> None:
        self._spec = spec
        own = weights.under(spec.name)
        self._gates = _Gates(
            own.tensor("hc_fn"), own.tensor("hc_scale"), own.tensor("hc_base"), spec.norm_eps
        )

    def __call__(self, x: mx.array) -> mx.array:
        wide = x.astype(mx.float32)
        streams = wide.reshape(-1, self._spec.streams, self._spec.width)
        gates = mx.sigmoid(self._gates(wide)) + self._spec.eps
        return _weighted_sum(gates, streams).astype(x.dtype)


class _Gates:
    """A connection's gates before their activations."""

    def __init__(self, matrix: mx.array, scales: mx.array, base: mx.array, eps: float) -> None:
        self._matrix = matrix.T
        self._scales = scales
        self._base = base
        self._eps = eps

    def __call__(self, x: mx.array) -> mx.array:
        return (mx.fast.rms_norm(x, None, self._eps) @ self._matrix) * self._scales + self._base


def _weighted_sum(gates: mx.array, streams: mx.array) -> mx.array:
    """`[1, tokens, width]`, from `gates [1, tokens, n]` and `streams [tokens, n, width]`."""
    return (gates.swapaxes(0, 1) @ streams).swapaxes(0, 1)
