"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's layers and MTP head, with fused delta projections."""

from dataclasses import replace

from ..layers import FeedForward
from ..layout import Fused, Layout, Run
from ..options import ANY, Options
from ..spec import ModelSpec
from . import parts, qwen3_5
from .parts import Config

OPTIONS: Options = {**qwen3_5.OPTIONS, "mlp_only_layers": ANY, "decoder_sparse_step": ANY}


def read(config: Config) -> ModelSpec:
    experts = qwen3_5.experts(config)
    dense = config.get("mlp_only_layers") or []
    step = parts.size(config, "decoder_sparse_step", default=1)
    feed_forwards: list[FeedForward] = []
    for index in range(parts.size(config, "num_hidden_layers")):
        if index in dense or (index + 1) % step:
            feed_forwards.append(parts.mlp(config))
        else:
            feed_forwards.append(experts)
    spec = qwen3_5.model(config, feed_forwards, head_feed_forward=experts)
    return replace(spec, layout=_layout(config))


def _layout(config: Config) -> Layout:
    """The files hold the outputs key head by key head, each with the value heads that it serves."""
    key_dim = parts.size(config, "linear_key_head_dim")
    key_heads = parts.size(config, "linear_num_key_heads")
    heads = parts.size(config, "linear_num_value_heads") // key_heads
    values = heads * parts.size(config, "linear_value_head_dim")
    query = key = Run("in_proj_qkv", key_dim)
    qkvz = (query, key, Run("in_proj_qkv", values), Run("in_proj_z", values))
    ba = (Run("in_proj_b", heads), Run("in_proj_a", heads))
    return Layout(fused=(Fused("in_proj_qkvz", qkvz), Fused("in_proj_ba", ba)))
