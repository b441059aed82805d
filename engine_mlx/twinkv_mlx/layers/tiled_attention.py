"""Causal attention in tiles of keys, for what MLX cannot fuse.

It reads shared and packed KV where it lies, and its memory does not grow with the context. Each
tile has a softmax of its own, and the tiles' outputs are weighted by their shares of the total.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx

from twinkv_common.model import layers as declared

from .. import dispatch
from ..cache.block import Run
from .kv_format import KvFormat, Vectors

TILE_VALUES = 1 << 25  # the most scores in one tile, and the most unpacked keys and values
_FEW_QUERIES = 32
# Few queries times many values is too small a product to fill a GPU, so it is cut into batches.
_BATCH_TOKENS = 256
_LEAST_BATCHED_TOKENS = 2048


class _Attended(NamedTuple):
    """Attention over some of the keys."""

    output: mx.array
    log_total: mx.array  # of the exponentials of their scores, in float32


def tile_tokens(spec: declared.Attention, queries: int, itemsize: int) -> int:
    """The most keys in a tile."""
    per_token = spec.heads * queries
    if unpacks(spec, queries, itemsize):
        per_token = max(per_token, 2 * spec.kv_heads * spec.head_dim)
    return max(TILE_VALUES // per_token // _BATCH_TOKENS, 1) * _BATCH_TOKENS


def unpacks(spec: declared.Attention, queries: int, itemsize: int) -> bool:
    """Whether a packed tile is unpacked before its products. That pays with many queries."""
    if not spec.kv_group:
        return False
    # The CPU's packed product adds up in the model's type, which 16 bits are too coarse for.
    is_coarse = itemsize < mx.float32.size and not dispatch.metal_chip()
    return queries > _FEW_QUERIES or is_coarse


def attend_in_tiles(
    spec: declared.Attention,
    kv: KvFormat,
    queries: mx.array,
    runs: Sequence[Run],
    position: int,
    *,
    sinks: mx.array | None = None,
    after: mx.array | None = None,
) -> mx.array:
    """The output for `[1, heads, tokens, head_dim]` queries that start at `position`.

    Left alone, MLX would start many tiles at once. So each waits for the one before it, and the
    first waits for `after`, which is another row's output.
    """
    count = queries.shape[2]
    # The heads that share a KV head become rows of one matrix, so that KV is read once.
    rows = (queries * spec.scale).reshape(1, spec.kv_heads, -1, spec.head_dim)
    positions = range(position, position + count)
    merged: _Attended | None = None
    for tile in _tiles(runs, tile_tokens(spec, count, queries.itemsize)):
        keys = kv.keys(tile)
        values = kv.values(tile)
        if after is not None:
            keys = keys.after(after)
            values = values.after(after)
        if unpacks(spec, count, queries.itemsize):
            keys = keys.unpacked()
            values = values.unpacked()
        scores = _masked(keys.product(rows, transpose=True), positions, tile.positions)
        probs = mx.softmax(scores, axis=-1, precise=True)
        attended = _Attended(_weighted_sum(probs, values, count), _log_total(scores, probs))
        merged = _merge(merged, attended) if merged else attended
        after = merged.output
    assert merged
    output = merged.output
    if sinks is not None:
        by_row = mx.repeat(sinks, count).reshape(spec.kv_heads, -1, 1)
        output = output * mx.sigmoid(merged.log_total - by_row)
    return output.astype(queries.dtype).reshape(queries.shape)


def _tiles(runs: Sequence[Run], most_tokens: int) -> Iterator[Run]:
    """A long run gives tiles of whole batches, and then one of the rest."""
    for block, positions in runs:
        edges = {*positions[::most_tokens], positions.stop}
        if len(positions) >= _LEAST_BATCHED_TOKENS:
            edges.add(positions.stop - len(positions) % _BATCH_TOKENS)
        for start, stop in pairwise(sorted(edges)):
            yield Run(block, range(start, stop))


def _masked(scores: mx.array, queries: range, keys: range) -> mx.array:
    if keys[-1] <= queries.start:
        return scores
    heads = scores.shape[2] // len(queries)
    query_positions = mx.tile(mx.arange(queries.start, queries.stop), heads)
    is_seen = query_positions[:, None] >= mx.arange(keys.start, keys.stop)
    return mx.where(is_seen, scores, mx.finfo(scores.dtype).min)


def _weighted_sum(probs: mx.array, values: Vectors, queries: int) -> mx.array:
    _, heads, rows, tokens = probs.shape
    if queries > _FEW_QUERIES or tokens < _LEAST_BATCHED_TOKENS or tokens % _BATCH_TOKENS:
        return values.product(probs, transpose=False)
    batches = tokens // _BATCH_TOKENS
    probs = probs.reshape(heads, rows, batches, _BATCH_TOKENS).swapaxes(1, 2)
    partial_sums = values.in_batches(batches).product(probs, transpose=False)
    return partial_sums.astype(mx.float32).sum(axis=1)[None]


def _log_total(scores: mx.array, probs: mx.array) -> mx.array:
    """The log of a softmax's denominator, since the best probability is `exp(best score) / total`.

    `mx.logsumexp` would round it to the scores' type, or need a copy of them in float32.
    """
    best_prob = probs.max(axis=-1, keepdims=True).astype(mx.float32)
    return scores.max(axis=-1, keepdims=True) - mx.log(best_prob)


def _merge(first: _Attended, second: _Attended) -> _Attended:
    share = mx.sigmoid(second.log_total - first.log_total)
    return _Attended(
        output=(1 - share) * first.output + share * second.output,
        log_total=mx.logaddexp(first.log_total, second.log_total),
    )
