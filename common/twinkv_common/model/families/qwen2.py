"""Qwen2 and Qwen2.5: a Llama with biases on its queries, keys and values."""

from dataclasses import replace

from ..config_values import Config, flag
from ..options import ANY, OptionError
from ..spec import ModelSpec
from . import parts
from .family import Family


def read(config: Config) -> ModelSpec:
    refuse_windows(config, first_layer=config.get("max_window_layers", 28))
    parts.require_full_attention(config)
    mlp = parts.mlp(config)
    attention = replace(parts.attention(config), qkv_bias=True, output_bias=False)
    layer = parts.layer(config, feed_forward=mlp, mixer=attention)
    return parts.model(config, [layer] * parts.size(config, "num_hidden_layers"))


def refuse_windows(config: Config, first_layer: int) -> None:
    """Some configs switch the window on, and give it no size, no layer or the whole context."""
    window = flag(config, "use_sliding_window") and config.get("sliding_window", 4096)
    if not window or first_layer >= parts.size(config, "num_hidden_layers"):
        return
    stretched = parts.attention(config).rope.stretched_positions
    if window < max(parts.size(config, "max_position_embeddings"), stretched):
        raise OptionError("use_sliding_window", True)


FAMILY = Family(
    read=read,
    sampling={"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    options={"use_sliding_window": ANY},
    generic_options=("rope_scaling",),
)
