"""gpt-oss: sliding-window and full attention in turn, with sinks, and experts with biases."""

from dataclasses import replace

from ..config_values import Config, number
from ..layers import ClampedSwiglu, Experts, Router
from ..layout import Fused, Layout, Run
from ..rope import rope_dictionary
from ..spec import ModelSpec
from . import parts
from .family import Family

_DEFAULTS = {
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
}
_USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}
_LAYOUT = Layout(
    fused=(Fused("gate_up_proj", (Run("gate_proj", 1), Run("up_proj", 1))),),
    transposed=(r"\.experts\.(gate_up|down)_proj$",),
    unpacked=(r"\.router\.",),
)


def read(config: Config) -> ModelSpec:
    config = parts.with_defaults(config, _DEFAULTS)
    if not rope_dictionary(config):
        config = {**config, "rope_parameters": _USUAL_ROPE}
    full = replace(parts.attention(config), sinks=True)
    sliding = replace(full, window=parts.size(config, "sliding_window"))
    by_type = {"full_attention": full, "sliding_attention": sliding}
    experts = _experts(config)
    layers = [
        parts.layer(config, feed_forward=experts, mixer=by_type[name])
        for name in parts.interleaved_types(config, "sliding_attention", period=2)
    ]
    return replace(parts.model(config, layers), layout=_LAYOUT)


def _experts(config: Config) -> Experts:
    activation = ClampedSwiglu(
        limit=number(config, "swiglu_limit"), alpha=number(config, "swiglu_alpha"), up_offset=1.0
    )
    return Experts(
        width=parts.size(config, "hidden_size"),
        count=parts.size(config, "num_local_experts"),
        active=parts.active_experts(config, among="num_local_experts"),
        units=parts.size(config, "intermediate_size"),
        router=Router(name="mlp.router", scoring="softmax_of_chosen", bias=True),
        activation=activation,
        bias=True,
    )


FAMILY = Family(read=read, generic_options=("rope_scaling",), other_formats_are_generic=True)
