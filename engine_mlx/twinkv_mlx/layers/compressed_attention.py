"""Attention over a sliding window and compressed rows, which all heads share.

Metal has no fused kernel for heads of this size, so the scores are written, a tile of queries at a
time. The sequences of a `RowGroup` go through every operation together, except for those that read
or write their own blocks.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple

import mlx.core as mx

from twinkv_common.model import layers as declared
from twinkv_common.model.tensors import StateKey

from ..cache.compressed_rows import CompressedRows
from ..cache.sequence import KvBuffer
from ..cache.state import Tensors
from ..weights.modules import Weights
from .compressor import Compressor
from .indexer import Indexer, IndexQueries
from .mixer import Mixer, RowGroup, Segment
from .query_tiles import QueryTile, query_tiles, side_by_side
from .rope import Rotary


class _Context(NamedTuple):
    """What the queries of a `RowGroup` attend to."""

    kvs: list[KvBuffer]
    tokens: mx.array  # `[sequences, window - 1 + count, head_dim]`
    after: Tensors  # the state after all the new tokens, which has the newest rows


class _AllRows:
    """All the stored rows, read in place. Its arrays are `[sequences, queries * heads, ...]`."""

    def __init__(self, rows: CompressedRows, tile: QueryTile, kvs: Sequence[KvBuffer]) -> None:
        self._width = max(tile.stored_counts)
        self._dim = rows.spec.dim
        self._pieces = [
            list(rows.pieces(kv, count)) for kv, count in zip(kvs, tile.stored_counts, strict=True)
        ]

    def scores(self, queries: mx.array) -> mx.array:
        scores = []
        for own, pieces in zip(mx.split(queries, len(queries)), self._pieces, strict=True):
            products = [own @ piece.swapaxes(1, 2) for piece in pieces]
            scores.append(side_by_side(products or [mx.zeros_like(own[..., :1])], self._width))
        return mx.concatenate(scores)

    def weighted_sum(self, probs: mx.array) -> mx.array:
        sums = []
        for index, pieces in enumerate(self._pieces):
            stops = accumulate(piece.shape[1] for piece in pieces)
            products = [
                probs[index : index + 1, :, stop - piece.shape[1] : stop] @ piece
                for piece, stop in zip(pieces, stops, strict=True)
            ]
            first, *others = products or [mx.zeros((1, probs.shape[1], self._dim), probs.dtype)]
            sums.append(sum(others, first))
        return mx.concatenate(sums)


class _ChosenRows:
    """A copy of the stored rows that each query chose. It is called as `_AllRows` is."""

    def __init__(
        self, rows: CompressedRows, tile: QueryTile, kvs: Sequence[KvBuffer], chosen: mx.array
    ) -> None:
        is_stored = chosen < tile.stored
        has_newest = (chosen == tile.newest).any(axis=-1, keepdims=True)
        self.mask = mx.concatenate([tile.window_mask, has_newest, is_stored], axis=-1)
        positions = mx.where(is_stored[..., None], rows.positions_of(chosen), 0)
        slices = [
            rows.slices_at(kv, own, length=(count + 1) * rows.spec.rate)
            for kv, count, own in zip(
                kvs, tile.stored_counts, mx.split(positions, len(kvs)), strict=True
            )
        ]
        self._rows = rows.from_slices(mx.concatenate(slices), len(chosen))

    def scores(self, queries: mx.array) -> mx.array:
        return _product_by_query(queries, self._rows.swapaxes(1, 2))

    def weighted_sum(self, probs: mx.array) -> mx.array:
        return _product_by_query(probs, self._rows)


def _product_by_query(x: mx.array, matrices: mx.array) -> mx.array:
    product = x.reshape(len(matrices), -1, x.shape[-1]) @ matrices
    return product.reshape(*x.shape[:2], -1)


class CompressedAttention(Mixer):
    """Its window is `[sequences, window, head_dim]`, in order, with zeros in front at first."""

    def __init__(self, spec: declared.CompressedAttention, weights: Weights, layer: int) -> None:
        self._spec = spec
        self._window_key = StateKey(layer, "window")
        self._rotary = Rotary(spec.rope, spec.head_dim)
        # Metal's RoPE adds a position to an unsigned index, so the position cannot be negative.
        backwards = tuple(-each for each in spec.rope.frequencies)
        self._inverse_rotary = Rotary(replace(spec.rope, frequencies=backwards), spec.head_dim)
        self._q_a_norm = weights.norm(spec.q_a_norm)
        self._kv_norm = weights.norm(spec.kv_norm)
        own = weights.under(spec.name)
        self._q_a_proj = own.linear("q_a_proj")
        self._q_b_proj = own.linear("q_b_proj")
        self._kv_proj = own.linear("kv_proj")
        self._o_a_proj = own.grouped_linear("o_a_proj", spec.output_groups)
        self._o_b_proj = own.linear("o_b_proj")
        dtype = weights.tensor(f"{spec.kv_norm.name}.weight").dtype
        self._sinks = own.tensor("sinks").astype(dtype)[None, :, None]
        self._query_scale = mx.array([spec.scale] * spec.head_dim, dtype)  # as a norm's weight
        self._compressor: Compressor | None = None
        self._indexer: Indexer | None = None
        self._compressors: list[Compressor] = []
        if spec.compressor:
            self._compressor = Compressor(spec.compressor, weights, layer, self._rotary)
            self._compressors.append(self._compressor)
        if spec.indexer:
            self._indexer = Indexer(spec, weights, layer)
            self._compressors.append(self._indexer.compressor)
        self._compressor_of = {
            name: each for each in self._compressors for name in each.rows.spec.states
        }

    def __call__(self, x: mx.array, segments: Sequence[Segment]) -> mx.array:
        spec = self._spec
        count = x.shape[1]
        positions = mx.array(
            [segment.position + index for segment in segments for index in range(segment.count)]
        )
        groups = {group: list(own) for group, own in groupby(segments, lambda each: each.group)}
        contexts = self._keep(x, positions, groups)
        low_rank = self._q_a_norm(self._q_a_proj(x))
        queries = self._q_b_proj(low_rank).reshape(count, spec.heads, 1, -1)
        queries = mx.fast.rms_norm(queries, self._query_scale, spec.eps)
        queries = self._rotary.rotate(queries, positions).reshape(1, count, -1)
        index = self._indexer.project(x, low_rank, positions) if self._indexer else None
        outputs: list[mx.array] = []
        for group, own in groups.items():
            previous = outputs[-1] if outputs else None
            outputs.append(self._attend(group, own, contexts[group], queries, index, previous))
        output = self._inverse_rotary.rotate(mx.concatenate(outputs), positions)
        output = self._o_b_proj(self._o_a_proj(output.reshape(1, count, -1)))
        # MLX would leave the state, and the writes that no query reads yet, to the end of the pass
        # or later. Until then it would keep every layer's inputs alive.
        kept = [tensor for context in contexts.values() for tensor in context.after.values()]
        for compressor in self._compressors:
            kept += [segment.kv.written_array(compressor.rows.key) for segment in segments]
        after_state: mx.array = mx.depends(output, kept)
        return after_state

    def from_declared(self, name: str, tensor: mx.array, length: int) -> mx.array:
        if name in self._compressor_of:
            return self._compressor_of[name].from_declared(name, tensor, length)
        if name == self._window_key.name:
            # In the declared ring, the oldest token is in the slot that the next one would take.
            tensor = mx.roll(tensor, -(length % self._spec.window), axis=0)
        return tensor[None]

    def to_declared(self, name: str, tensor: mx.array, length: int) -> mx.array:
        if name in self._compressor_of:
            return self._compressor_of[name].to_declared(name, tensor, length)
        if name == self._window_key.name:
            tensor = mx.roll(tensor, length % self._spec.window, axis=1)
        return tensor[0]

    def _keep(
        self, x: mx.array, positions: mx.array, groups: dict[RowGroup, list[Segment]]
    ) -> dict[RowGroup, _Context]:
        """Work out the next states, and do all the writes.

        Sequences may share a block, and a view from before a write would make MLX copy the array.
        """
        count = x.shape[1]
        vectors = self._kv_norm(self._kv_proj(x)).reshape(count, 1, 1, -1)
        vectors = self._rotary.rotate(vectors, positions).reshape(1, count, -1)
        compressed = [compressor(x, groups) for compressor in self._compressors]
        contexts = {}
        for group, segments in groups.items():
            tokens, after = self._join_window(group, group.part_of(vectors))
            for states in compressed:
                after = {**after, **states[group]}
            contexts[group] = _Context([segment.kv for segment in segments], tokens, after)
        return contexts

    def _join_window(self, group: RowGroup, vectors: mx.array) -> tuple[mx.array, Tensors]:
        """The tokens that the group sees, and its window after all of them."""
        key = self._window_key
        window = self._spec.window
        whole = group.count
        # The oldest token is out of sight of even the first query.
        tokens = mx.concatenate([group.state[key][:, 1:], vectors], axis=1)

        def window_after(counts: Sequence[int]) -> Tensors:
            if whole == 1:
                return {key: tokens}
            # This is a gather, because a slice would keep a whole chunk alive in a checkpoint.
            places = mx.array([list(range(count - 1, count - 1 + window)) for count in counts])
            return {key: mx.take_along_axis(tokens, places[..., None], axis=1)}

        after = window_after([whole] * group.rows)

        def state_after(counts: Sequence[int]) -> Tensors:
            return after if min(counts) == whole else window_after(counts)

        group.updates.append(state_after)
        return tokens, after

    def _attend(
        self,
        group: RowGroup,
        segments: Sequence[Segment],
        context: _Context,
        queries: mx.array,
        index: IndexQueries | None,
        previous: mx.array | None,
    ) -> mx.array:
        """The group's `[tokens, heads, 1, head_dim]` output, from the whole step's queries.

        Left alone, MLX would start many tiles at once. So each waits for the one before it, and
        the first waits for `previous`, which is another group's output.
        """
        spec = self._spec
        positions = [segment.position for segment in segments]
        tiles = group.shared((QueryTile, spec), lambda: query_tiles(spec, positions, group.count))

        def part(packed: mx.array, tile: QueryTile) -> mx.array:
            own = group.part_of(packed)[:, tile.span.start : tile.span.stop]
            return own if previous is None else mx.depends(own, previous)

        outputs = []
        for tile in tiles:
            chosen = None
            if tile.drops_rows:
                assert self._indexer and index
                own = IndexQueries(part(index.queries, tile), part(index.costs, tile))
                newest_keys = context.after[self._indexer.compressor.last_row_key]
                chosen = self._indexer.choose(tile, own, context.kvs, newest_keys)
            previous = self._attend_in_tile(tile, context, part(queries, tile), chosen)
            outputs.append(previous)
        return mx.concatenate(outputs, axis=1).reshape(-1, spec.heads, 1, spec.head_dim)

    def _attend_in_tile(
        self, tile: QueryTile, context: _Context, queries: mx.array, chosen: mx.array | None
    ) -> mx.array:
        """`[sequences, queries * heads, head_dim]`. As rows of one matrix, heads share a read."""
        spec = self._spec
        queries = queries.reshape(len(queries), -1, spec.head_dim)
        near = context.tokens[:, tile.span.start : tile.span.stop + spec.window - 1]
        stored: _AllRows | _ChosenRows | None = None
        if self._compressor:
            near = mx.concatenate([near, context.after[self._compressor.last_row_key]], axis=1)
            if chosen is not None:
                stored = _ChosenRows(self._compressor.rows, tile, context.kvs, chosen)
            elif max(tile.stored_counts):
                stored = _AllRows(self._compressor.rows, tile, context.kvs)
        scores = [queries @ near.swapaxes(1, 2)]
        if stored:
            scores.append(stored.scores(queries))
        mask = stored.mask if isinstance(stored, _ChosenRows) else tile.whole_mask
        probs = self._softmax(scores, mask)
        output = probs[..., 1 : 1 + near.shape[1]] @ near
        if stored:
            output = output + stored.weighted_sum(probs[..., 1 + near.shape[1] :])
        return output

    def _softmax(self, parts: Sequence[mx.array], mask: mx.array | None) -> mx.array:
        """Over the sink and then these parts of the scores."""
        by_query = [part.reshape(-1, self._spec.heads, part.shape[-1]) for part in parts]
        sinks = mx.broadcast_to(self._sinks, (*by_query[0].shape[:2], 1))
        scores = mx.concatenate([sinks, *by_query], axis=-1)
        if mask is not None:
            scores = mx.where(mask, scores, mx.finfo(scores.dtype).min)
        return mx.softmax(scores, axis=-1, precise=True).reshape(*parts[0].shape[:2], -1)
