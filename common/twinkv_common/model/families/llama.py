"""Llama, and the many models that use its config, such as SmolLM2."""

from ..config_values import Config
from ..spec import ModelSpec
from . import parts
from .family import Family


def read(config: Config) -> ModelSpec:
    parts.require_full_attention(config)
    layer = parts.layer(config, feed_forward=parts.mlp(config), mixer=parts.attention(config))
    return parts.model(config, [layer] * parts.size(config, "num_hidden_layers"))


FAMILY = Family(read=read, generic_options=("layer_types", "rope_scaling"))
