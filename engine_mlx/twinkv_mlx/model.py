"""A model built from the layers that its spec declares."""

from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx

from twinkv_common.model.spec import ModelSpec

from .cache.scratch import with_scratch
from .cache.state import FrozenState, StackedStates, Tensors, dtype_of
from .layers.embedding import embed
from .layers.hyper_connections import collapse
from .layers.layer import Layer
from .layers.mixer import RowGroup, Segment, groups_of, states_after
from .layers.mtp import MtpHead, Output
from .layers.per_layer_inputs import LayerEmbeddings
from .parallel import Group
from .weights.modules import Transform, Weights


class Model:
    """One rank's part of a model. It only builds graphs, and only on the device thread."""

    def __init__(self, spec: ModelSpec, weights: Weights, group: Group, dtype: mx.Dtype) -> None:
        """The spec and the weights are this rank's."""
        self._spec = spec
        self._group = group
        self._dtype = dtype
        self._embedding = weights.embedding("embed_tokens")
        self._layer_embeddings: LayerEmbeddings | None = None
        if spec.layer_embeddings:
            self._layer_embeddings = LayerEmbeddings(
                spec.layer_embeddings, weights, spec.vocab, group
            )
        self._layers = [
            Layer(layer, weights.under(f"layers.{index}"), index, group)
            for index, layer in enumerate(spec.layers)
        ]
        self._collapse = collapse(spec.hyper_head, weights)
        self._norm = weights.norm(spec.norm)
        self._lm_head: Transform = self._embedding.as_linear
        if not spec.tied:
            self._lm_head = weights.linear("lm_head")
        self._mixers = [layer.mixer for layer in self._layers]  # as `StateKey.layer` counts them
        self._head: MtpHead | None = None
        if spec.loaded_head:
            self._head = MtpHead(spec.loaded_head, weights.under("mtp"), len(spec.layers), group)
            self._mixers.append(self._head.layer.mixer)

    def forward(self, tokens: mx.array, segments: Sequence[Segment]) -> mx.array:
        """The `[tokens, width]` hidden vectors of a step's packed tokens, after the last norm."""
        embeddings = self._embed(tokens)
        x = embeddings
        if self._spec.embedding_scale != 1:
            x = x * self._spec.embedding_scale
        layer_inputs: Sequence[mx.array | None] = [None] * len(self._layers)
        if self._layer_embeddings:
            layer_inputs = self._layer_embeddings(x, tokens)
        if self._spec.hyper_head:
            x = mx.tile(x, self._spec.hyper_head.streams)
        for layer, layer_input in zip(self._layers, layer_inputs, strict=True):
            x = layer(x, tokens, segments, layer_input)
        output = Output(x, self._norm(self._collapse(x)))
        if self._head:
            self._head.follow(tokens, embeddings, output, segments)
        return output.normed[0]

    def logits(self, hidden: mx.array) -> mx.array:
        """`[rows, vocab]` in float32, over the whole vocabulary."""
        logits = self._lm_head(hidden)
        if self._group.tp_size > 1:
            logits = self._group.all_gather(logits.T).T
        logits = logits.astype(mx.float32)
        if self._spec.logit_cap:
            return self._spec.logit_cap * mx.tanh(logits / self._spec.logit_cap)
        return logits

    def draft(
        self, tokens: mx.array, segments: Sequence[Segment], depths: Sequence[int]
    ) -> list[mx.array]:
        """For each segment, so many tokens that the MTP head expects after the segment's one token.

        The deepest come first, so that a segment leaves the batch from its end. Any KV that the
        head writes past a sequence's end is overwritten by the next forward pass, and the lanes'
        other state stays as it is.
        """
        assert self._head
        [group] = groups_of(segments)
        hidden = self._head.last_hidden(group)[None]
        segments = [
            replace(each, kv=with_scratch(each.kv, len(self._layers), depth))
            for each, depth in zip(segments, depths, strict=True)
        ]
        levels = []
        for level in range(depths[0]):
            rows = sum(depth > level for depth in depths)
            if level:
                segments = _moved_on(segments, rows)
            tokens = tokens[:rows]
            output = self._head(tokens, self._embed(tokens), hidden[:, :rows], segments)
            hidden = self._head.hidden_of(output)
            tokens = mx.argmax(self.logits(output.normed[0]), axis=-1).astype(mx.int32)
            levels.append(tokens)
        return [
            mx.concatenate([tokens[row : row + 1] for tokens in levels[:depth]])
            for row, depth in enumerate(depths)
        ]

    def empty_state(self) -> FrozenState:
        zeros = {
            key: mx.zeros(state.shape, dtype_of(state, self._dtype))
            for key, state in self._spec.states.items()
            if not state.per_token
        }
        return self.from_declared(zeros, length=0)

    def from_declared(self, declared: Tensors, length: int) -> FrozenState:
        tensors = {
            key: self._mixers[key.layer].from_declared(key.name, tensor, length)
            for key, tensor in declared.items()
        }
        return FrozenState(tensors, length)

    def to_declared(self, state: FrozenState) -> Tensors:
        return {
            key: self._mixers[key.layer].to_declared(key.name, tensor, state.length)
            for key, tensor in state.unstacked().tensors.items()
        }

    def _embed(self, tokens: mx.array) -> mx.array:
        return embed(self._embedding, tokens, self._spec.vocab, self._group)


def _moved_on(segments: Sequence[Segment], rows: int) -> list[Segment]:
    """The first rows' segments for their next drafted token, with the state that this one left."""
    states = states_after(dict(enumerate(segments)), dict.fromkeys(range(rows), 1))
    group = RowGroup(slice(0, rows), rows, StackedStates(list(states.values())))
    return [
        Segment(segments[row].tokens, state.length, segments[row].kv, group)
        for row, state in states.items()
    ]
