"""The kinds of layer, one to a file. Each declares its weights, its state and how it shards.

All are frozen and hashable. `width` is always the model's, and the names of a layer's weights
follow `layers.N.` in the weight files.
"""

from .attention import Attention
from .experts import Experts
from .gated_delta import GatedDelta
from .layer import FeedForward, Layer, Mixer
from .mlp import Activation, Mlp
from .mtp import MtpHead
from .norm import Norm

__all__ = [
    "Activation",
    "Attention",
    "Experts",
    "FeedForward",
    "GatedDelta",
    "Layer",
    "Mixer",
    "Mlp",
    "MtpHead",
    "Norm",
]
