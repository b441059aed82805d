"""A multi-token prediction (MTP) head: one more layer, which drafts the token after next."""

from dataclasses import dataclass, replace

from ..support import Kind
from ..tensors import State, Weight, matrix, prefixed
from .hyper_connections import HyperHead
from .layer import Layer
from .norm import Norm, norm_weights


@dataclass(frozen=True, kw_only=True)
class MtpHead:
    """`norm(layer(fc(embedding_norm(token's embedding), hidden_norm(previous hidden vector))))`.

    It uses the model's embedding and output matrix. Its weights' names follow `mtp.`.

    With a `hyper_head`, the hidden vector is the residual streams that the last layer leaves, or
    that this layer left for the previous draft. Each stream enters the layer as
    `e_proj(embedding_norm(token's embedding)) + h_proj(hidden_norm(previous stream))`, and the
    output is `norm(hyper_head(the layer's streams))`.
    """

    width: int
    embedding_norm: Norm
    hidden_norm: Norm
    layer: Layer
    hyper_head: HyperHead | None = None
    norm: Norm
    offset_in_files: frozenset[str] = frozenset()  # the norms' weights that have their 1 already

    @property
    def kind(self) -> Kind:
        return Kind.MTP_HEAD

    @property
    def weights(self) -> dict[str, Weight]:
        weights = {
            **norm_weights(self.embedding_norm, self.hidden_norm, self.norm),
            **self._projections(),
            **prefixed("layers.0", self.layer.weights),
        }
        for name in self.offset_in_files:
            weights[name] = replace(weights[name], unit_offset="never")
        # The head is small, so it is packed only if the files hold it packed.
        return {name: replace(weight, packable=False) for name, weight in weights.items()}

    @property
    def states(self) -> dict[str, State]:
        """Its layer's, and the model's last hidden vector, which pairs with the next token."""
        size = self.width
        if self.hyper_head:
            size *= self.hyper_head.streams
        hidden = State(shape=(size,), per_token=False, export="hidden", float32=True, stacked=False)
        return self.layer.states | {"hidden": hidden}

    def sharded(self, tp_size: int) -> "MtpHead":
        return replace(self, layer=self.layer.sharded(tp_size))

    def _projections(self) -> dict[str, Weight]:
        if not self.hyper_head:
            return {"fc.weight": matrix(self.width, 2 * self.width)}
        square = matrix(self.width, self.width)
        return {"e_proj.weight": square, "h_proj.weight": square, **self.hyper_head.weights}
