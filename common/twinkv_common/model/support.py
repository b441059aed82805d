"""The terms in which an engine declares what it can run."""

from dataclasses import dataclass
from enum import StrEnum

from .formats import FORMATS, Format


class Kind(StrEnum):
    """A part of a model that needs code of its own in an engine. Messages use the values."""

    ATTENTION = "attention"
    SLIDING_ATTENTION = "sliding-window attention"
    GATED_DELTA = "the gated delta rule"
    COMPRESSED_ATTENTION = "compressed attention"
    MLP = "an MLP"
    EXPERTS = "a mixture of experts"
    MLP_AND_EXPERTS = "an MLP beside a mixture of experts"
    HYPER_CONNECTIONS = "hyper-connections"
    PER_LAYER_INPUTS = "per-layer inputs"
    MTP_HEAD = "an MTP head"


class Feature(StrEnum):
    """What an engine may do beyond `BasicEngine`. Messages use the values."""

    DRAFTS = "speculation"  # drafted rows, `commit` and `draft`
    SLIDE = "slide"
    DISK_CACHE = "the disk cache"  # the `export_` and `restore_` methods
    TENSOR_PARALLEL = "tensor parallelism"
    BATCHING = "batching of requests"  # the rows of a step share one pass over the weights
    LOOKAHEAD = "lookahead"  # chained rows
    RANDOM_WEIGHTS = "random weights"  # `ModelSpec.random_weights`
    PACKED_KV = "8-bit KV"  # `Attention.kv_group`
    FLOAT16 = "float16 arithmetic"


@dataclass(frozen=True, kw_only=True)
class Support:
    """One engine's declaration. Start-up refuses what it lacks, or turns that off and warns."""

    kinds: frozenset[Kind]
    formats: frozenset[Format]
    features: frozenset[Feature]
    widens_weights: bool = False  # whether it holds a packed matrix as `Packing.widened`


FULL_SUPPORT = Support(
    kinds=frozenset(Kind), formats=frozenset(FORMATS), features=frozenset(Feature)
)
