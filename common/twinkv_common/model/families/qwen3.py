"""Qwen3: a Llama with norms on its queries and keys, dense or with experts."""

from collections.abc import Sequence
from dataclasses import replace

from ..config_values import Config
from ..layers import FeedForward
from ..spec import ModelSpec
from . import parts, qwen2
from .family import Family


def read(config: Config) -> ModelSpec:
    qwen2.refuse_windows(config, first_layer=config.get("max_window_layers", 28))
    return _model(config, [parts.mlp(config)] * parts.size(config, "num_hidden_layers"))


def read_moe(config: Config) -> ModelSpec:
    qwen2.refuse_windows(config, first_layer=0)
    experts = parts.experts(config, renormalised_by_default=False)
    return _model(config, parts.dense_or_experts(config, experts))


def _model(config: Config, feed_forwards: Sequence[FeedForward]) -> ModelSpec:
    parts.require_full_attention(config)
    attention = parts.with_qk_norms(config, parts.attention(config))
    layers = [parts.layer(config, feed_forward=each, mixer=attention) for each in feed_forwards]
    return parts.model(config, layers)


DENSE = Family(
    read=read,
    sampling={"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    options=qwen2.FAMILY.options,
    generic_options=("rope_scaling", "rope_parameters"),
)
MOE = replace(DENSE, read=read_moe, generic_options=())
