"""The inputs of the attention kernels' trials, and their results by plain XLA."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from twinkv_common.model.layers import Attention
from twinkv_common.model.spec import ModelSpec

from ...cache.pool import NO_LANE, PAGE, KvPool
from ..xla import attention as xla
from ..xla import window as xla_window
from . import flash
from .mosaic import Comparison

TOLERANCE = 0.1  # outputs reach 4, and both sides round queries and weights to bfloat16
_SHARPNESS = 3  # few keys decide an output, so a lost page shows even in a long row
_HIGHEST_SINK = 10  # about the log of a long row's total, so that an error in that shows


class Case(NamedTuple):
    tokens: int  # in each row, with padding
    starts: tuple[int, ...]
    counts: tuple[int, ...]


class Heads(NamedTuple):
    kv_heads: int
    group: int
    dim: int
    window: int | None
    has_sinks: bool

    @property
    def sinks(self) -> Array | None:
        if not self.has_sinks:
            return None
        sinks = jnp.linspace(0, _HIGHEST_SINK, self.kv_heads * self.group)
        return sinks.reshape(self.kv_heads, self.group)


def heads_of(spec: ModelSpec) -> set[Heads]:
    """No kernel reads packed KV, so such layers have no trial."""
    mixers = [layer.mixer for layer in spec.all_layers]
    return {
        Heads(
            kv_heads=mixer.kv_heads,
            group=mixer.heads // mixer.kv_heads,
            dim=mixer.head_dim,
            window=mixer.window,
            has_sinks=mixer.sinks,
        )
        for mixer in mixers
        if isinstance(mixer, Attention) and not mixer.kv_group
    }


def long_row(heads: Heads, tiles: int, interpret: bool) -> int:
    """A length at which each block of the card reuses its buffers."""
    resident = flash.resident_blocks(flash.Tiling.of(1, heads.dim), heads.dim, interpret)
    return max(resident // (heads.kv_heads * tiles), 1) * (flash.MOST_STAGES + 1) * PAGE


def random(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(jnp.bfloat16)


def random_queries(*shape: int) -> Array:
    return _SHARPNESS * jnp.asarray(random(0, *shape), jnp.float32)


def stored(tokens: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The bits of `tokens [B, S, H, D]`, with NaN past each row's length."""
    spoiled = tokens.copy()
    spoiled[np.arange(tokens.shape[1]) >= lengths[:, None]] = np.nan
    return spoiled.view(np.uint16)


def _compare(
    ours: Array,
    queries: Array,
    keys: np.ndarray,
    values: np.ndarray,
    seen: np.ndarray,
    sinks: Array | None,
) -> Comparison:
    """A query that sees nothing is padding, whose output need only be finite."""
    scaled = xla.scale_queries(queries, jnp.bfloat16)
    output, log_total = jax.jit(xla.attend)(scaled, keys, values, seen)
    expected = xla.with_sinks(output, log_total, sinks)
    is_real = np.expand_dims(seen.any(-1), (2, 3, 4))
    return Comparison(ours, jnp.where(is_real, expected, ours), TOLERANCE)


def compare_paged(
    spec: ModelSpec,
    dtype: str,
    kernel: Callable[[Array, KvPool, Array, Array, Array, Array | None], Array],
    serves: Callable[[Array, KvPool], bool],
    cases: Callable[[Heads], Sequence[Case]],
) -> list[Comparison]:
    if dtype != "bfloat16":
        return []
    comparisons = []
    for heads in heads_of(spec):
        if heads.window:
            continue
        for case in cases(heads):
            starts = np.array(case.starts, np.int32)
            lengths = starts + np.array(case.counts, np.int32)
            rows, width = len(starts), int(lengths.max()) // PAGE + 1
            queries = random_queries(rows, case.tokens, heads.kv_heads, heads.group, heads.dim)
            keys, values = random(1, 2, rows, width * PAGE, heads.kv_heads, heads.dim)
            # The pool has the pages in reverse, so that the table matters.
            table = np.arange(rows * width, dtype=np.int32)[::-1].reshape(rows, width)
            pool = KvPool(
                *(
                    jnp.asarray(stored(each, lengths).reshape(-1, PAGE, *each.shape[2:])[::-1])
                    for each in (keys, values)
                )
            )
            if not serves(queries, pool):
                continue
            ours = kernel(
                queries,
                pool,
                jnp.asarray(table),
                jnp.asarray(starts),
                jnp.asarray(lengths),
                heads.sinks,
            )
            positions = (starts[:, None] + np.arange(case.tokens))[:, :, None]
            seen = (np.arange(width * PAGE) <= positions) & (positions < lengths[:, None, None])
            comparisons.append(_compare(ours, queries, keys, values, seen, heads.sinks))
    return comparisons


def compare_windowed(
    spec: ModelSpec,
    dtype: str,
    kernel: Callable[[Array, KvPool, KvPool, Array, Array, Array | None], Array],
    serves: Callable[[Array, KvPool], bool],
    counts: Sequence[int],
) -> list[Comparison]:
    """A ring that has wrapped, one that is partly written and a row of padding."""
    if dtype != "bfloat16":
        return []
    comparisons = []
    for heads in heads_of(spec):
        if not heads.window:
            continue
        lanes = jnp.array([1, 0, NO_LANE])
        starts = jnp.array([3 * heads.window - 3, 5, 0])
        tokens = random(1, 2, 2, heads.window, heads.kv_heads, heads.dim)
        rings = KvPool(*jnp.asarray(tokens.view(np.uint16)))
        written = np.array([5, heads.window])
        spoiled = KvPool(*(jnp.asarray(stored(each, written)) for each in tokens))
        for count in counts:
            queries = random_queries(3, count, heads.kv_heads, heads.group, heads.dim)
            if not serves(queries, rings):
                continue
            own_tokens = random(2, 2, 3, count, heads.kv_heads, heads.dim)
            own = KvPool(*jnp.asarray(own_tokens.view(np.uint16)))
            ours = kernel(queries, spoiled, own, lanes, starts, heads.sinks)
            plain = jax.jit(xla_window.window_attention)
            expected = plain(queries, rings, own, lanes, starts, heads.sinks)
            comparisons.append(Comparison(ours, expected, TOLERANCE))
    return comparisons
