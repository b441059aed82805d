"""What this engine can run. Start-up and `twinkv doctor` read it."""

from twinkv_common.model.formats import FP8_AS_MXFP8, MLX_FORMATS
from twinkv_common.model.support import Feature, Kind, Support

SUPPORT = Support(
    kinds=frozenset(
        {
            Kind.ATTENTION,
            Kind.SLIDING_ATTENTION,
            Kind.COMPRESSED_ATTENTION,
            Kind.GATED_DELTA,
            Kind.MLP,
            Kind.EXPERTS,
            Kind.MLP_AND_EXPERTS,
            Kind.HYPER_CONNECTIONS,
            Kind.PER_LAYER_INPUTS,
            Kind.MTP_HEAD,
        }
    ),
    formats=frozenset({*MLX_FORMATS, *FP8_AS_MXFP8}),
    features=frozenset(
        {
            Feature.DRAFTS,
            Feature.SLIDE,
            Feature.DISK_CACHE,
            Feature.TENSOR_PARALLEL,
            Feature.BATCHING,
            Feature.LOOKAHEAD,
            Feature.FLOAT16,
            Feature.PACKED_KV,
        }
    ),
)

# A generic model declares no layers or formats, since mlx-lm's own code loads and runs it.
GENERIC_SUPPORT = Support(
    kinds=frozenset(),
    formats=frozenset(),
    features=frozenset({Feature.DISK_CACHE, Feature.LOOKAHEAD, Feature.FLOAT16}),
)
