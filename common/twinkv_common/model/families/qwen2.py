"""Qwen2 and Qwen2.5: a Llama with biases on its queries, keys and values."""

from dataclasses import replace

from ..spec import ModelSpec
from . import parts
from .parts import Config


def read(config: Config) -> ModelSpec:
    depth = parts.uniform_depth(config)
    mlp = parts.mlp(config)
    attention = replace(parts.attention(config), qkv_bias=True, output_bias=False)
    layer = parts.layer(config, feed_forward=mlp, mixer=attention)
    return parts.model(config, [layer] * depth)
