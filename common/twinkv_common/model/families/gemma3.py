"""Gemma 3's text model: sliding-window layers with a global one among every few.

Each part of a layer has a norm after it as well as before. All its norms scale by 1 + w, and MLX's
converter leaves them as they are.
"""

from collections.abc import Sequence
from dataclasses import replace

from ..config_values import Config
from ..layers import Attention, Layer, Mlp
from ..options import ANY
from ..spec import ModelSpec
from ..tensors import UnitOffset
from . import parts
from .family import Family

# The published multimodal configs omit every value that equals transformers' default.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1_000_000.0,
    "rope_local_base_freq": 10_000.0,
}


def read(config: Config) -> ModelSpec:
    config = parts.with_defaults(config, _DEFAULTS)
    period = parts.size(config, "sliding_window_pattern")
    layer_types = parts.interleaved_types(config, "sliding_attention", period)
    by_type = {
        "full_attention": layer(config, _global_attention(config), "always"),
        "sliding_attention": layer(config, _sliding_attention(config), "always"),
    }
    spec = model(config, [by_type[name] for name in layer_types], "always")
    return replace(spec, overflows_float16=True)


def model(config: Config, layers: Sequence[Layer], unit_offset: UnitOffset) -> ModelSpec:
    spec = parts.model(config, layers, unit_offset)
    return replace(
        spec,
        embedding_scale=spec.width**0.5,
        logit_cap=float(config.get("final_logit_softcapping", 0)) or None,
        # Some MLX conversions store an output matrix of their own, and their configs do not say so.
        tied_by_files=parts.may_be_tied(config),
    )


def _global_attention(config: Config) -> Attention:
    rope = {"rope_theta": config["rope_theta"]}
    rope.update(parts.nested_rope(config, "full_attention"))
    rope.update(config.get("rope_scaling", {}))
    return _attention(
        config, rope, "rope_scaling" if "rope_scaling" in config else "rope_parameters"
    )


def _sliding_attention(config: Config) -> Attention:
    rope = {"rope_theta": config["rope_local_base_freq"]}
    rope.update(parts.nested_rope(config, "sliding_attention"))
    return replace(
        _attention(config, rope, "rope_parameters"), window=parts.size(config, "sliding_window")
    )


def _attention(config: Config, rope: Config, source: str) -> Attention:
    """`source` is the key that a refusal of the RoPE type names."""
    attention = parts.attention(
        {**config, "rope_parameters": None, "rope_scaling": None, source: rope}
    )
    scalar = config["query_pre_attn_scalar"]
    if scalar <= 0:
        raise ValueError(f"query_pre_attn_scalar is {scalar!r}")
    return parts.with_qk_norms(config, replace(attention, scale=scalar**-0.5), "always")


def mlp(config: Config) -> Mlp:
    return replace(parts.mlp(config), activation="gelu_tanh", bias=False)


def layer(config: Config, attention: Attention, unit_offset: UnitOffset) -> Layer:
    return Layer(
        mixer_norm=parts.norm(config, "input_layernorm", unit_offset),
        mixer=attention,
        mixer_output_norm=parts.norm(config, "post_attention_layernorm", unit_offset),
        feed_forward_norm=parts.norm(config, "pre_feedforward_layernorm", unit_offset),
        feed_forward=mlp(config),
        feed_forward_output_norm=parts.norm(config, "post_feedforward_layernorm", unit_offset),
    )


FAMILY = Family(
    read=read,
    sampling={"top_k": 64, "top_p": 0.95},
    options={
        "hidden_act": ANY,  # which some configs have beside the next, and nothing reads
        "hidden_activation": ("gelu_pytorch_tanh",),
        "final_logit_softcapping": ANY,
    },
    generic_options=("rope_scaling",),
    other_formats_are_generic=True,
)
