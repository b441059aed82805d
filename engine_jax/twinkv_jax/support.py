"""What this engine can run. Start-up and `twinkv doctor` read it."""

from twinkv_common.model.formats import FORMATS
from twinkv_common.model.support import Feature, Kind, Support

SUPPORT = Support(
    kinds=frozenset(
        {
            Kind.ATTENTION,
            Kind.SLIDING_ATTENTION,
            Kind.GATED_DELTA,
            Kind.COMPRESSED_ATTENTION,
            Kind.MLP,
            Kind.EXPERTS,
            Kind.MLP_AND_EXPERTS,
            Kind.HYPER_CONNECTIONS,
            Kind.PER_LAYER_INPUTS,
            Kind.MTP_HEAD,
        }
    ),
    formats=frozenset(FORMATS),
    widens_weights=True,
    features=frozenset(
        {
            Feature.DRAFTS,
            Feature.SLIDE,
            Feature.DISK_CACHE,
            Feature.TENSOR_PARALLEL,
            Feature.BATCHING,
            Feature.LOOKAHEAD,
            Feature.RANDOM_WEIGHTS,
            Feature.PACKED_KV,
        }
    ),
)
