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
from .mixer import Segment


class MtpHead:
    """Its state is its layer's KV, and the model's last hidden vector as it is declared."""

    def __init__(self, spec: declared.MtpHead, weights: Weights, index: int, group: Group) -> None:
        self._hidden_key = StateKey(index, "hidden")
        self._embedding_norm = weights.norm(spec.embedding_norm)
        self._hidden_norm = weights.norm(spec.hidden_norm)
        self._fc = weights.linear("fc")
        self.layer = Layer(spec.layer, weights.under("layers.0"), index, group)
        self._norm = weights.norm(spec.norm)

    def __call__(
        self, embeddings: mx.array, previous: mx.array, segments: Sequence[Segment]
    ) -> mx.array:
        """The head's hidden vectors, from each token's embedding and the vector before it."""
        previous = previous.astype(embeddings.dtype)
        joined = [self._embedding_norm(embeddings), self._hidden_norm(previous)]
        return self._norm(self.layer(self._fc(mx.concatenate(joined, axis=-1)), segments))

    def last_hidden(self, state: Tensors) -> mx.array:
        """`[1, 1, width]`."""
        return state[self._hidden_key][None, None]

    def follow(self, embeddings: mx.array, hidden: mx.array, segments: Sequence[Segment]) -> None:
        """Keep the head's state level with a step of the model, which gave `hidden`."""
        previous = []
        for segment in segments:
            own = hidden[:, segment.tokens]
            previous += [self.last_hidden(segment.state).astype(hidden.dtype), own[:, :-1]]
            segment.updates.append(partial(self._state_after, own))
        # Nothing reads the output, so only the KV is ever computed.
        self(embeddings, mx.concatenate(previous, axis=1), segments)

    def _state_after(self, hidden: mx.array, count: int) -> Tensors:
        # This is a gather, because a slice would keep a whole chunk alive in a checkpoint.
        last = hidden[0, mx.array([count - 1])]
        return {self._hidden_key: last.squeeze(0).astype(mx.float32)}
