"""What a family's file declares."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from ..config_values import Config
from ..options import UNSET, Options
from ..spec import ModelSpec

# The options that change what a model computes, with the values that every family implements.
USUAL_OPTIONS: Options = {
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "use_bidirectional_attention": (False,),
    "per_layer_config": ({},),
    "hidden_act": ("silu", "swish"),
    "use_sliding_window": (False,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "llama_4_scaling": UNSET,  # vLLM's form of `llama_4_scaling_beta`
}


@dataclass(frozen=True, kw_only=True)
class Family:
    """`read` raises `OptionError` for whatever else the layers cannot express."""

    read: Callable[[Config], ModelSpec]
    # What the models' makers advise, in the keys of generation_config.json. An architecture whose
    # models need different settings has none.
    sampling: Mapping[str, float] = field(default_factory=dict)
    # Where it differs from `USUAL_OPTIONS`: what it implements besides, and what else it refuses.
    options: Options = field(default_factory=dict)
    # The options that mlx-lm implements further, so that a model refused for one goes to mlx-lm.
    # Any other refusal is final, as mlx-lm would ignore the option.
    generic_options: Collection[str] = ()
    # Whether weights in a format that the engine lacks go to mlx-lm.
    other_formats_are_generic: bool = False
