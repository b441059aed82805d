"""Causal attention over a sliding window."""

from collections.abc import Sequence

import mlx.core as mx

from twinkv_common.model import layers as declared
from twinkv_common.model.tensors import StateKey

from ..cache.state import Tensors
from ..weights.modules import Weights
from .attention import Attention, by_segment
from .mixer import Segment

# A slice keeps its whole array alive. That is cheaper than a copy after a draft, but after a chunk
# of a prefill it would make a checkpoint much larger than its declared size.
_MOST_SPARE_TOKENS = 8


class SlidingAttention(Attention):
    """Its state is the last `window` keys and values, each `[1, kv_heads, window, head_dim]`.

    They are in order, with zeros in front while the context is shorter than the window. A step
    joins them to its own tokens, which is its only copy: the next state is a slice of that array.
    The size never changes while decoding, so MLX's pool hands back the same buffers.
    """

    def __init__(self, spec: declared.Attention, weights: Weights, layer: int) -> None:
        super().__init__(spec, weights, layer)
        assert spec.window
        self._window = spec.window

    def from_declared(self, name: str, tensor: mx.array, length: int) -> mx.array:
        # In the declared ring, the oldest token is in the slot that the next one would take.
        in_order = mx.roll(tensor, -(length % self._window), axis=0)
        return in_order.swapaxes(0, 1)[None]

    def to_declared(self, name: str, tensor: mx.array, length: int) -> mx.array:
        return mx.roll(tensor[0].swapaxes(0, 1), length % self._window, axis=0)

    def _keep(self, segments: Sequence[Segment], keys: mx.array, values: mx.array) -> None:
        own_keys = by_segment(keys.swapaxes(0, 2), segments)
        own_values = by_segment(values.swapaxes(0, 2), segments)
        for segment, *own in zip(segments, own_keys, own_values, strict=True):
            segment.windows[self._layer] = self._join(segment, *own)

    def _attend(self, segments: Sequence[Segment], queries: list[mx.array]) -> list[mx.array]:
        return [
            mx.fast.scaled_dot_product_attention(
                own,
                *segment.windows[self._layer],
                scale=self._spec.scale,
                mask=self._mask(segment),
                sinks=self._sinks,
            )
            for segment, own in zip(segments, queries, strict=True)
        ]

    def _join(
        self, segment: Segment, keys: mx.array, values: mx.array
    ) -> tuple[mx.array, mx.array]:
        """The keys and values that the row sees. Its next state joins the segment's updates."""
        keys_key = StateKey(self._layer, "window_keys")
        values_key = StateKey(self._layer, "window_values")
        # The oldest token is out of sight of even the first query.
        keys = mx.concatenate([segment.state[keys_key][:, :, 1:], keys], axis=2)
        values = mx.concatenate([segment.state[values_key][:, :, 1:], values], axis=2)

        def window_after(count: int) -> Tensors:
            return {
                keys_key: self._window_after(keys, count),
                values_key: self._window_after(values, count),
            }

        whole = segment.count
        after_all = window_after(whole)

        def state_after(count: int) -> Tensors:
            return after_all if count == whole else window_after(count)

        segment.updates.append(state_after)
        unwritten = max(self._window - 1 - segment.position, 0)
        seen_keys = keys[:, :, unwritten:]
        if self._is_copied(keys):
            # MLX would leave the copies to the end of the pass, and keep every layer's chunk alive.
            seen_keys = mx.depends(seen_keys, list(after_all.values()))
        return seen_keys, values[:, :, unwritten:]

    def _is_copied(self, joined: mx.array) -> bool:
        return joined.shape[2] - self._window > _MOST_SPARE_TOKENS

    def _window_after(self, joined: mx.array, count: int) -> mx.array:
        kept = joined[:, :, count - 1 : count - 1 + self._window]
        if self._is_copied(joined):
            return kept * 1  # The product makes the copy.
        return kept

    def _mask(self, segment: Segment) -> mx.array | str | None:
        """Which keys each query sees. It is an array only if the window hides some."""
        window = self._window
        earlier = min(segment.position, window - 1)
        total = earlier + segment.count
        if total <= window:
            return "causal" if segment.count > 1 else None
        if window not in segment.window_masks:
            distance = mx.arange(earlier, total)[:, None] - mx.arange(total)
            segment.window_masks[window] = (distance >= 0) & (distance < window)
        return segment.window_masks[window]
