"""The multi-token prediction (MTP) head."""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx

from twinkv_common.model import layers as declared
from twinkv_common.model.tensors import StateKey

from ..cache.state import Tensors
from ..parallel import Group
from ..weights.modules import Weights
from .layer import Layer
from .mixer import RowGroup, Segment, groups_of


class MtpHead:
    """Its state is its layer's KV, and the model's last hidden vector, as `[rows, width]`."""

    def __init__(self, spec: declared.MtpHead, weights: Weights, index: int, group: Group) -> None:
        self._hidden_key = StateKey(index, "hidden")
        self._embedding_norm = weights.norm(spec.embedding_norm)
        self._hidden_norm = weights.norm(spec.hidden_norm)
        self._fc = weights.linear("fc")
        self.layer = Layer(spec.layer, weights.under("layers.0"), index, group)
        self._norm = weights.norm(spec.norm)

    def __call__(
        self,
        tokens: mx.array,
        embeddings: mx.array,
        previous: mx.array,
        segments: Sequence[Segment],
    ) -> mx.array:
        """The head's hidden vectors, from each token's embedding and the vector before it."""
        previous = previous.astype(embeddings.dtype)
        joined = [self._embedding_norm(embeddings), self._hidden_norm(previous)]
        return self._norm(self.layer(self._fc(mx.concatenate(joined, axis=-1)), tokens, segments))

    def last_hidden(self, group: RowGroup) -> mx.array:
        """`[rows, width]`."""
        return group.state[self._hidden_key]

    def follow(
        self, tokens: mx.array, embeddings: mx.array, hidden: mx.array, segments: Sequence[Segment]
    ) -> None:
        """Keep the head's state level with a step of the model, which gave `hidden`."""
        previous = []
        for group in groups_of(segments):
            shifted = self.last_hidden(group).astype(hidden.dtype)[:, None]
            if group.count > 1:
                shifted = mx.concatenate([shifted, group.part_of(hidden)[:, :-1]], axis=1)
            previous.append(shifted.reshape(1, -1, hidden.shape[-1]))
            starts = range(group.tokens.start, group.tokens.stop, group.count)
            group.updates.append(partial(self._state_after, hidden, starts))
        # Nothing reads the output, so only the KV is ever computed.
        self(tokens, embeddings, mx.concatenate(previous, axis=1), segments)

    def _state_after(self, hidden: mx.array, starts: range, counts: Sequence[int]) -> Tensors:
        last = [start + count - 1 for start, count in zip(starts, counts, strict=True)]
        # This is a gather, because a slice would keep a whole chunk alive in a checkpoint.
        return {self._hidden_key: hidden[0, mx.array(last)].astype(mx.float32)}
