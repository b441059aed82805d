"""Causal attention over a sliding window."""

from collections.abc import Sequence
from itertools import groupby

import mlx.core as mx

from twinkv_common.model import layers as declared
from twinkv_common.model.tensors import StateKey

from ..cache.state import Tensors
from ..weights.modules import Weights
from .attention import Attention, Kv
from .mixer import RowGroup, Segment

# A slice keeps its whole array alive. That is cheaper than a copy after a draft, but after a chunk
# of a prefill it would make a checkpoint much larger than its declared size.
_MOST_SPARE_TOKENS = 8


class SlidingAttention(Attention):
    """Its state is the last `window` keys and values, each `[rows, kv_heads, window, head_dim]`.

    They are in order, with zeros in front while the context is shorter than the window. A step
    joins them to its own tokens, which is its only copy: the next state is a slice of that array.
    The size never changes while decoding, so MLX's pool hands back the same buffers.
    Rows of one length share that copy, and one call of attention.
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

    def _attend(self, segments: Sequence[Segment], queries: mx.array, kv: Kv | None) -> mx.array:
        outputs = [
            self._attend_group(group, [segment.position for segment in members], queries, kv)
            for group, members in groupby(segments, lambda segment: segment.group)
        ]
        return mx.concatenate(outputs)

    def _attend_group(
        self, group: RowGroup, positions: list[int], queries: mx.array, kv: Kv | None
    ) -> mx.array:
        window = self._window
        earlier = [min(position, window - 1) for position in positions]
        # A layer with no KV of its own finds what the layer that it reuses has joined.
        seen = group.shared((Kv, self._layer), lambda: self._join(group, kv, max(earlier)))
        output = mx.fast.scaled_dot_product_attention(
            _by_row(group, queries),
            seen.keys,
            seen.values,
            scale=self._spec.scale,
            mask=group.shared((_mask, window), lambda: _mask(window, earlier, group.count)),
            sinks=self._sinks,
        )
        if group.count == 1:
            return output
        return output.swapaxes(1, 2).reshape(-1, *queries.shape[1:])

    def _join(self, group: RowGroup, kv: Kv | None, earlier: int) -> Kv:
        """So many earlier tokens and then the rows' own. It also leaves the group's update."""
        assert kv
        names = [StateKey(self._layer, "window_keys"), StateKey(self._layer, "window_values")]
        # The oldest token is out of sight of even the first query.
        joined = {
            name: mx.concatenate([group.state[name][:, :, 1:], _by_row(group, own)], axis=2)
            for name, own in zip(names, kv, strict=True)
        }

        def window_after(counts: Sequence[int]) -> Tensors:
            return {name: self._window_after(each, counts) for name, each in joined.items()}

        whole = group.count
        after_all = window_after([whole] * group.rows)

        def state_after(counts: Sequence[int]) -> Tensors:
            return after_all if min(counts) == whole else window_after(counts)

        group.updates.append(state_after)
        keys, values = joined.values()
        if self._is_copied(keys):
            # MLX would leave the copies to the end of the pass, and keep every layer's chunk alive.
            keys = mx.depends(keys, list(after_all.values()))
        unwritten = self._window - 1 - earlier
        return Kv(keys[:, :, unwritten:], values[:, :, unwritten:])

    def _is_copied(self, joined: mx.array) -> bool:
        return joined.shape[2] - self._window > _MOST_SPARE_TOKENS

    def _window_after(self, joined: mx.array, counts: Sequence[int]) -> mx.array:
        spans = [slice(count - 1, count - 1 + self._window) for count in counts]
        if min(counts) < max(counts):
            return mx.concatenate(
                [joined[row : row + 1, :, span] for row, span in enumerate(spans)]
            )
        kept = joined[:, :, spans[0]]
        if self._is_copied(joined):
            return kept * 1  # The product makes the copy.
        return kept


def _by_row(group: RowGroup, x: mx.array) -> mx.array:
    """`[rows, heads, count, head_dim]`, from the step's `[tokens, heads, 1, head_dim]`."""
    own = x[group.tokens]
    if group.count == 1:
        return own
    return own.reshape(group.rows, group.count, x.shape[1], -1).swapaxes(1, 2)


def _mask(window: int, earlier: list[int], count: int) -> mx.array | str | None:
    """Which keys each query sees, if each row has so many `earlier` tokens in sight."""
    most = max(earlier)
    total = most + count
    is_even = min(earlier) == most
    if is_even and total <= window:
        return "causal" if count > 1 else None
    keys = mx.arange(total)
    distance = mx.arange(most, total)[:, None] - keys
    is_seen = (distance >= 0) & (distance < window)
    if is_even:
        return is_seen
    first_written = mx.array([most - each for each in earlier])
    return is_seen & (keys >= first_written[:, None, None, None])
