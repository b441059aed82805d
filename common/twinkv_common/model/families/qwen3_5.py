"""Qwen3.5 and its successors: gated delta layers with gated attention among them, and an MTP head.

Its norms scale by 1 + w, except the one inside a delta layer. MLX's converter adds the 1 and drops
the head. Others keep it, and `head_norms.py` finds what they did to its norms.
"""

from collections.abc import Sequence
from dataclasses import replace

from ..config_values import Config
from ..layers import FeedForward, GatedDelta, Layer, MtpHead
from ..spec import ModelSpec
from ..tensors import UnitOffset
from . import parts
from .family import Family


def read(config: Config) -> ModelSpec:
    mlp = parts.mlp(config)
    return _model(config, [mlp] * parts.size(config, "num_hidden_layers"), head_feed_forward=mlp)


def read_moe(config: Config) -> ModelSpec:
    routed = parts.experts(config, renormalised_by_default=True)
    shared = replace(parts.mlp(config, "shared_expert_intermediate_size"), name="mlp.shared_expert")
    experts = replace(routed, shared=shared)
    return _model(config, parts.dense_or_experts(config, experts), head_feed_forward=experts)


def _model(
    config: Config, feed_forwards: Sequence[FeedForward], head_feed_forward: FeedForward
) -> ModelSpec:
    period = parts.size(config, "full_attention_interval", default=4)
    layer_types = parts.interleaved_types(config, "linear_attention", period)
    layers = []
    for layer_type, feed_forward in zip(layer_types, feed_forwards, strict=True):
        if layer_type == "full_attention":
            layers.append(_attention_layer(config, feed_forward, "unless converted"))
        else:
            layers.append(_delta_layer(config, feed_forward))
    spec = parts.model(config, layers, "unless converted")
    if "linear_attention" not in layer_types:
        return spec
    return replace(spec, mtp_head=_mtp_head(config, head_feed_forward))


def _attention_layer(config: Config, feed_forward: FeedForward, unit_offset: UnitOffset) -> Layer:
    attention = replace(parts.attention(config, rotated_share=0.25), gated=True)
    attention = parts.with_qk_norms(config, attention, unit_offset)
    return parts.layer(config, feed_forward=feed_forward, mixer=attention, unit_offset=unit_offset)


def _delta_layer(config: Config, feed_forward: FeedForward) -> Layer:
    delta = GatedDelta(
        width=parts.size(config, "hidden_size"),
        key_heads=parts.size(config, "linear_num_key_heads"),
        value_heads=parts.size(config, "linear_num_value_heads"),
        key_dim=parts.size(config, "linear_key_head_dim"),
        value_dim=parts.size(config, "linear_value_head_dim"),
        kernel=parts.size(config, "linear_conv_kernel_dim"),
        norm=parts.norm(
            config, "linear_attn.norm", width=parts.size(config, "linear_value_head_dim")
        ),
    )
    return parts.layer(
        config, feed_forward=feed_forward, mixer=delta, unit_offset="unless converted"
    )


def _mtp_head(config: Config, feed_forward: FeedForward) -> MtpHead:
    return MtpHead(
        width=parts.size(config, "hidden_size"),
        embedding_norm=parts.norm(config, "pre_fc_norm_embedding", "always"),
        hidden_norm=parts.norm(config, "pre_fc_norm_hidden", "always"),
        layer=_attention_layer(config, feed_forward, "always"),
        norm=parts.norm(config, "norm", "always"),
    )


MOE = Family(
    read=read_moe,
    sampling={"top_k": 20, "top_p": 0.95},
    options={"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")},
    generic_options=("rope_parameters", "num_experts"),
)
DENSE = replace(MOE, read=read, options={**MOE.options, "num_experts": (0,)})
