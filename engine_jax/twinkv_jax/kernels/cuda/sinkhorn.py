"""All of Sinkhorn's rounds in one launch. XLA needs one for every few rounds.

A thread holds one token's whole matrix in its registers, so no thread waits for another.
"""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from twinkv_common.model.spec import ModelSpec

from ..xla import sinkhorn as xla_sinkhorn
from .delta_layouts import COMPILER_PARAMS
from .mosaic import Comparison, interpreter

_THREADS = 128  # in a block

Lines = list[list[Array]]  # a matrix's rows or its columns. Each entry has a number for each token.


def sinkhorn(logits: Array, rounds: int, eps: float, *, interpret: bool) -> Array:
    """As the XLA function of this name."""
    tokens, n, _ = logits.shape
    blocks = pl.cdiv(tokens, _THREADS)
    by_entry = jnp.pad(logits.reshape(tokens, n * n).T, ((0, 0), (0, blocks * _THREADS - tokens)))

    def normalized(lines: Lines) -> Lines:
        return [_divided(line, reduce(jnp.add, line) + eps) for line in lines]

    def one_round(_: Array, columns: Lines) -> Lines:
        return normalized(_transposed(normalized(_transposed(columns))))

    def balance(source: Any, target: Any) -> None:
        own = pl.ds(lax.axis_index("block") * _THREADS, _THREADS)
        rows = [[source[row * n + column, own] for column in range(n)] for row in range(n)]
        rows = [[entry + eps for entry in _softmax(row)] for row in rows]
        columns = lax.fori_loop(1, rounds, one_round, normalized(_transposed(rows)))
        for row, column in np.ndindex(n, n):
            target[row * n + column, own] = columns[column][row]

    kernel = plgpu.kernel(
        balance,
        out_type=jax.ShapeDtypeStruct(by_entry.shape, by_entry.dtype),  # type: ignore[no-untyped-call]
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=COMPILER_PARAMS,
        interpret=interpreter(interpret),
    )
    with jax.named_scope("sinkhorn"):
        balanced: Array = kernel(by_entry)
    return balanced[:, :tokens].T.reshape(logits.shape)


def _transposed(lines: Lines) -> Lines:
    return [list(line) for line in zip(*lines, strict=True)]


def _divided(line: list[Array], total: Array) -> list[Array]:
    """A division costs several times a product, and the rounds run one after another."""
    inverse = 1 / total
    return [entry * inverse for entry in line]


def _softmax(line: list[Array]) -> list[Array]:
    largest = reduce(jnp.maximum, line)
    powers = [jnp.exp(entry - largest) for entry in line]
    return _divided(powers, reduce(jnp.add, powers))


def trial(spec: ModelSpec, dtype: str, *, interpret: bool) -> list[Comparison]:
    """Over more than one block, with logits so far apart that every round counts."""
    connection = spec.layers[0].mixer_connection
    if not connection:
        return []
    shape = (_THREADS + 3, connection.streams, connection.streams)
    logits = 4 * np.random.default_rng(0).standard_normal(shape, np.float32)
    settings: dict[str, Any] = {"rounds": connection.rounds, "eps": connection.eps}
    ours = jax.jit(partial(sinkhorn, interpret=interpret, **settings))(logits)
    expected = jax.jit(partial(xla_sinkhorn.looped, **settings))(logits)
    return [Comparison(ours, expected, 1e-5)]
