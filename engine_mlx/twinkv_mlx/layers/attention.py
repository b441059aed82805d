"""Causal attention over the whole context."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from twinkv_common.model import layers as declared

from .. import dispatch
from ..weights.modules import Weights
from .attention_route import Route, route_of
from .kv_format import KvFormat
from .mixer import Mixer, Segment
from .rope import Rotary
from .tiled_attention import attend_in_tiles


def by_segment(x: mx.array, segments: Sequence[Segment]) -> list[mx.array]:
    """Each segment's part of a `[..., heads, tokens, channels]` array, in one graph node."""
    if len(segments) == 1:
        return [x]
    return list(mx.split(x, [segment.tokens.start for segment in segments[1:]], axis=2))


class Kv(NamedTuple):
    keys: mx.array
    values: mx.array


class _KvProjection:
    """A step's keys and values, normed but not rotated, as `[tokens, kv_heads, 1, head_dim]`."""

    def __init__(self, spec: declared.Attention, weights: Weights) -> None:
        self._shape = (-1, spec.kv_heads, 1, spec.head_dim)
        self._k_norm = weights.optional_norm(spec.k_norm)
        self._v_norm = weights.optional_norm(spec.v_norm)
        own = weights.under(spec.name)
        self._k_proj = own.linear("k_proj")
        self._v_proj = None if spec.values_from_keys else own.linear("v_proj")

    def __call__(self, x: mx.array) -> Kv:
        keys = self._k_proj(x).reshape(self._shape)
        values = keys if self._v_proj is None else self._v_proj(x).reshape(self._shape)
        return Kv(self._k_norm(keys), self._v_norm(values))


class Attention(Mixer):
    """Its state is per token, in the sequence's `KvBuffer`.

    The projections, RoPE and packing are done for all rows at once. Each row then costs one write
    and one attention call. A layer that reuses another's KV reads it under that layer's index.
    """

    def __init__(self, spec: declared.Attention, weights: Weights, layer: int) -> None:
        self._spec = spec
        self._layer = layer if spec.kv_layer is None else spec.kv_layer
        self._rotary = Rotary(spec.rope, spec.head_dim)
        self._format = KvFormat(spec, self._layer)
        self._q_norm = weights.optional_norm(spec.q_norm)
        own = weights.under(spec.name)
        self._q_proj = own.linear("q_proj")
        self._o_proj = own.linear("o_proj")
        self._sinks = own.tensor("sinks") if spec.sinks else None
        self._kv_proj = _KvProjection(spec, weights) if spec.kv_layer is None else None

    def __call__(self, x: mx.array, segments: Sequence[Segment]) -> mx.array:
        spec = self._spec
        count = x.shape[1]
        queries = self._q_proj(x).reshape(count, spec.heads, 1, -1)
        gate = None
        if spec.gated:
            queries, gate = mx.split(queries, 2, axis=-1)
        positions = mx.array(
            [segment.position + index for segment in segments for index in range(segment.count)]
        )
        queries = self._rotary.rotate(self._q_norm(queries), positions)
        if spec.query_scale:
            scale = 1 + spec.query_scale.beta * mx.log1p(positions // spec.query_scale.period)
            queries = queries * scale.astype(queries.dtype).reshape(count, 1, 1, 1)
        kv = None
        if self._kv_proj:
            keys, values = self._kv_proj(x)
            kv = Kv(self._rotary.rotate(keys, positions), values)
        output = self._attend(segments, queries, kv)
        if gate is not None:
            output = output * mx.sigmoid(gate)
        return self._o_proj(output.reshape(1, count, -1))

    def _attend(self, segments: Sequence[Segment], queries: mx.array, kv: Kv | None) -> mx.array:
        """The whole step's output, which is `[tokens, heads, 1, head_dim]` as its queries are."""
        if kv:
            self._write(segments, kv)
        outputs: list[mx.array] = []
        for segment, own in zip(
            segments, by_segment(queries.swapaxes(0, 2), segments), strict=True
        ):
            previous = outputs[-1] if outputs else None
            outputs.append(self._attend_over_cache(segment, own, previous))
        return mx.concatenate(outputs, axis=2).swapaxes(0, 2)

    def _write(self, segments: Sequence[Segment], kv: Kv) -> None:
        """All writes come before any read.

        Rows may share a block, and a view from before a write would make MLX copy the whole array.
        """
        joined = mx.concatenate([kv.keys, kv.values], axis=2).swapaxes(0, 2)
        for key, stored in self._format.stored(joined).items():
            for segment, own in zip(segments, by_segment(stored, segments), strict=True):
                segment.kv.write(key, segment.position, own)

    def _attend_over_cache(
        self, segment: Segment, queries: mx.array, previous: mx.array | None
    ) -> mx.array:
        spec = self._spec
        count = segment.count
        seen = range(segment.position + count)
        runs = segment.kv.runs(seen)
        route = route_of(spec, count, len(seen), len(runs), queries.itemsize, dispatch.metal_chip())
        if route is Route.TILED:
            return attend_in_tiles(
                spec,
                self._format,
                queries,
                runs,
                segment.position,
                sinks=self._sinks,
                after=previous,
            )
        [run] = runs
        return mx.fast.scaled_dot_product_attention(
            queries,
            self._format.keys(run).unpacked().vectors,
            self._format.values(run).unpacked().vectors,
            scale=spec.scale,
            mask="causal" if count > 1 else None,
            sinks=self._sinks,
            force_fused=route is Route.FORCED,
        )
