"""Llama, and the many models that use its config, such as SmolLM2."""

from ..spec import ModelSpec
from . import parts
from .parts import Config


def read(config: Config) -> ModelSpec:
    depth = parts.uniform_depth(config)
    layer = parts.layer(config, feed_forward=parts.mlp(config), mixer=parts.attention(config))
    return parts.model(config, [layer] * depth)
