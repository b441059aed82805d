"""The multi-token prediction (MTP) head."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from twinkv_common.model import layers as declared
from twinkv_common.model.tensors import StateKey

from ..cache.state import Tensors
from ..parallel import Group
from ..weights.modules import Weights
from .hyper_connections import collapse
from .layer import Layer
from .mixer import RowGroup, Segment, groups_of


class Output(NamedTuple):
    """What the model, or the head, makes of a step's tokens."""

    residual: mx.array  # as the last layer leaves it
    normed: mx.array  # the input of the output matrix


class MtpHead:
    """Its state is its layer's, and the model's last hidden vector, as `[rows, hidden size]`."""

    def __init__(self, spec: declared.MtpHead, weights: Weights, index: int, group: Group) -> None:
        self._spec = spec
        self._hidden_key = StateKey(index, "hidden")
        self._embedding_norm = weights.norm(spec.embedding_norm)
        self._hidden_norm = weights.norm(spec.hidden_norm)
        if spec.hyper_head:
            self._e_proj = weights.linear("e_proj")
            self._h_proj = weights.linear("h_proj")
        else:
            self._fc = weights.linear("fc")
        self.layer = Layer(spec.layer, weights.under("layers.0"), index, group)
        self._collapse = collapse(spec.hyper_head, weights)
        self._norm = weights.norm(spec.norm)

    def __call__(
        self,
        tokens: mx.array,
        embeddings: mx.array,
        previous: mx.array,
        segments: Sequence[Segment],
    ) -> Output:
        """`previous` has the hidden vector before each token."""
        x = self.layer(self._join(embeddings, previous.astype(embeddings.dtype)), tokens, segments)
        return Output(x, self._norm(self._collapse(x)))

    def hidden_of(self, output: Output) -> mx.array:
        """The vectors that this head pairs with the next tokens."""
        return output.residual if self._spec.hyper_head else output.normed

    def last_hidden(self, group: RowGroup) -> mx.array:
        """`[rows, hidden size]`."""
        return group.state[self._hidden_key]

    def follow(
        self, tokens: mx.array, embeddings: mx.array, output: Output, segments: Sequence[Segment]
    ) -> None:
        """Keep the head's state level with a step of the model, which gave `output`."""
        hidden = self.hidden_of(output)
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

    def _join(self, embeddings: mx.array, previous: mx.array) -> mx.array:
        """The layer's input."""
        embeddings = self._embedding_norm(embeddings)
        if not self._spec.hyper_head:
            return self._fc(mx.concatenate([embeddings, self._hidden_norm(previous)], axis=-1))
        streams = previous.reshape(*previous.shape[:2], -1, self._spec.width)
        x = self._h_proj(self._hidden_norm(streams)) + self._e_proj(embeddings)[:, :, None]
        return x.reshape(previous.shape)

    def _state_after(self, hidden: mx.array, starts: range, counts: Sequence[int]) -> Tensors:
        last = [start + count - 1 for start, count in zip(starts, counts, strict=True)]
        # This is a gather, because a slice would keep a whole chunk alive in a checkpoint.
        return {self._hidden_key: hidden[0, mx.array(last)].astype(mx.float32)}
