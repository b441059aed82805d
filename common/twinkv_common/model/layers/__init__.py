"""The kinds of layer, one to a file. Each declares its weights, its state and how it shards.

All are frozen and hashable. `width` is always the model's, and the names of a layer's weights
follow `layers.N.` in the weight files.
"""

from .attention import Attention, QueryScale
from .compressed_attention import CompressedAttention, Compressor, Indexer
from .experts import Experts
from .gated_delta import GatedDelta
from .hyper_connections import HyperConnection, HyperHead
from .layer import FeedForward, Layer, Mixer
from .mlp import Activation, ClampedSwiglu, Mlp
from .mlp_and_experts import MlpAndExperts
from .mtp import MtpHead
from .norm import Norm
from .per_layer_inputs import InputGate, LayerEmbeddings
from .router import Router, Scoring

__all__ = [
    "Activation",
    "Attention",
    "ClampedSwiglu",
    "CompressedAttention",
    "Compressor",
    "Experts",
    "FeedForward",
    "GatedDelta",
    "HyperConnection",
    "HyperHead",
    "Indexer",
    "InputGate",
    "Layer",
    "LayerEmbeddings",
    "Mixer",
    "Mlp",
    "MlpAndExperts",
    "MtpHead",
    "Norm",
    "QueryScale",
    "Router",
    "Scoring",
]
