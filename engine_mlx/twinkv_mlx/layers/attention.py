"""Causal attention over the whole context."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from twinkv_common.model import layers as declared
from twinkv_common.model.tensors import StateKey

from ..weights.modules import Weights
from .mixer import Mixer, Segment
from .rope import Rotary


class Context(NamedTuple):
    """What a segment's queries attend over. The last keys and values are the segment's own."""

    keys: mx.array
    values: mx.array
    mask: mx.array | None = None  # None if each query sees all up to its own token


class Attention(Mixer):
    """Its state is per token, in the sequence's `KvBuffer`."""

    def __init__(self, spec: declared.Attention, weights: Weights, layer: int) -> None:
        self._spec = spec
        self._layer = layer
        self._rotary = Rotary(spec.rope, spec.head_dim)
        self._q_norm = weights.optional_norm(spec.q_norm)
        self._k_norm = weights.optional_norm(spec.k_norm)
        own = weights.under(spec.name)
        self._q_proj = own.linear("q_proj")
        self._k_proj = own.linear("k_proj")
        self._v_proj = own.linear("v_proj")
        self._o_proj = own.linear("o_proj")

    def __call__(self, x: mx.array, segments: Sequence[Segment]) -> mx.array:
        spec = self._spec
        count = x.shape[1]
        queries = self._q_proj(x).reshape(1, count, spec.heads, -1)
        keys = self._k_proj(x).reshape(1, count, spec.kv_heads, -1)
        values = self._v_proj(x).reshape(1, count, spec.kv_heads, -1)
        gate = None
        if spec.gated:
            queries, gate = mx.split(queries, 2, axis=-1)
        queries = self._q_norm(queries).swapaxes(1, 2)
        keys = self._k_norm(keys).swapaxes(1, 2)
        values = values.swapaxes(1, 2)
        outputs = [self._attend(segment, queries, keys, values) for segment in segments]
        output = mx.concatenate(outputs, axis=2).swapaxes(1, 2)
        if gate is not None:
            output = output * mx.sigmoid(gate)
        return self._o_proj(output.reshape(1, count, -1))

    def moved(self, name: str, tokens: mx.array, distance: int) -> mx.array:
        if name == "keys":
            return self._rotary.move(tokens, distance)
        return tokens

    def _attend(
        self, segment: Segment, queries: mx.array, keys: mx.array, values: mx.array
    ) -> mx.array:
        """One segment's output, from the whole step's `[1, heads, tokens, head_dim]` arrays."""
        queries = self._rotary.rotate(queries[:, :, segment.tokens], segment.position)
        keys = self._rotary.rotate(keys[:, :, segment.tokens], segment.position)
        context = self._extend(segment, keys, values[:, :, segment.tokens])
        mask: mx.array | str | None = context.mask
        if mask is None and segment.count > 1:
            mask = "causal"
        return mx.fast.scaled_dot_product_attention(
            queries, context.keys, context.values, scale=self._spec.scale, mask=mask
        )

    def _extend(self, segment: Segment, keys: mx.array, values: mx.array) -> Context:
        """Add the segment's keys and values to those before it."""
        keys_key = StateKey(self._layer, "keys")
        values_key = StateKey(self._layer, "values")
        segment.kv.write(keys_key, segment.position, keys)
        segment.kv.write(values_key, segment.position, values)
        seen = range(segment.position + segment.count)
        return Context(segment.kv.read(keys_key, seen), segment.kv.read(values_key, seen))
