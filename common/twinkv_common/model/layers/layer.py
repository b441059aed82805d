"""A decoder layer: a mixer, which looks at earlier tokens, and then a feed-forward part."""

from dataclasses import dataclass, replace

from ..tensors import State, Weight
from .attention import Attention
from .experts import Experts
from .gated_delta import GatedDelta
from .mlp import Mlp
from .norm import Norm, norm_weights

Mixer = Attention | GatedDelta
FeedForward = Mlp | Experts


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Each of the two parts computes `x + output_norm(all_reduce(part(norm(x))))`."""

    mixer_norm: Norm
    mixer: Mixer
    mixer_output_norm: Norm | None = None
    feed_forward_norm: Norm
    feed_forward: FeedForward
    feed_forward_output_norm: Norm | None = None

    @property
    def weights(self) -> dict[str, Weight]:
        norms = norm_weights(
            self.mixer_norm,
            self.mixer_output_norm,
            self.feed_forward_norm,
            self.feed_forward_output_norm,
        )
        return norms | self.feed_forward.weights | self.mixer.weights

    @property
    def states(self) -> dict[str, State]:
        return self.mixer.states

    def sharded(self, tp_size: int) -> "Layer":
        return replace(
            self, feed_forward=self.feed_forward.sharded(tp_size), mixer=self.mixer.sharded(tp_size)
        )
