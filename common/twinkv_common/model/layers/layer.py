"""A decoder layer: a mixer, which looks at earlier tokens, and then a feed-forward part."""

from dataclasses import dataclass, replace

from ..support import Kind
from ..tensors import State, Weight
from .attention import Attention
from .compressed_attention import CompressedAttention
from .experts import Experts
from .gated_delta import GatedDelta
from .hyper_connections import HyperConnection
from .mlp import Mlp
from .mlp_and_experts import MlpAndExperts
from .norm import Norm, norm_weights
from .per_layer_inputs import InputGate

Mixer = Attention | CompressedAttention | GatedDelta
FeedForward = Mlp | Experts | MlpAndExperts


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Each of the two parts computes `x + output_norm(all_reduce(part(norm(x))))`.

    A part's connection takes the place of that sum. After both parts come the input gate, and then
    the layer's scalar.
    """

    mixer_norm: Norm
    mixer: Mixer
    mixer_output_norm: Norm | None = None
    feed_forward_norm: Norm | None  # None for a part that has norms of its own
    feed_forward: FeedForward
    feed_forward_output_norm: Norm | None = None
    mixer_connection: HyperConnection | None = None
    feed_forward_connection: HyperConnection | None = None
    input_gate: InputGate | None = None
    scaled: bool = False  # whether its output is multiplied by the weight `layer_scalar`

    @property
    def kinds(self) -> set[Kind]:
        parts = (self.mixer, self.feed_forward, self.mixer_connection, self.feed_forward_connection)
        return {part.kind for part in parts if part}

    @property
    def experts(self) -> Experts | None:
        if isinstance(self.feed_forward, MlpAndExperts):
            return self.feed_forward.experts
        if isinstance(self.feed_forward, Experts):
            return self.feed_forward
        return None

    @property
    def weights(self) -> dict[str, Weight]:
        norms = norm_weights(
            self.mixer_norm,
            self.mixer_output_norm,
            self.feed_forward_norm,
            self.feed_forward_output_norm,
        )
        weights = norms | self.feed_forward.weights | self.mixer.weights
        for part in (self.mixer_connection, self.feed_forward_connection, self.input_gate):
            if part:
                weights.update(part.weights)
        if self.scaled:
            weights["layer_scalar"] = Weight(shape=(1,), role="vector")
        return weights

    @property
    def states(self) -> dict[str, State]:
        return self.mixer.states

    def sharded(self, tp_size: int) -> "Layer":
        return replace(
            self, feed_forward=self.feed_forward.sharded(tp_size), mixer=self.mixer.sharded(tp_size)
        )
