"""The parts that families share, read from the keys that most configs use."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...errors import ArchitectureError
from ..layers import Attention, Experts, FeedForward, Layer, Mixer, Mlp, Norm, Router
from ..rope import Rope
from ..spec import ModelSpec
from ..tensors import UnitOffset

Config = Mapping[str, Any]


def size(config: Config, key: str, default: int | None = None) -> int:
    """A positive integer, which the config must have unless there is a default."""
    value = config[key] if default is None else config.get(key) or default
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{key} is {value!r}")
    return value


def require_silu(config: Config) -> None:
    if config.get("hidden_act", "silu") != "silu":
        raise ArchitectureError(f"the activation {config['hidden_act']!r} is not supported")


def require_layer_types(config: Config, expected: list[str]) -> None:
    if (config.get("layer_types") or expected) != expected or config.get("use_sliding_window"):
        raise ArchitectureError("layers with a sliding window are not supported")


def uniform_depth(config: Config) -> int:
    """The number of layers, in a family where each has full attention and SiLU."""
    require_silu(config)
    depth = size(config, "num_hidden_layers")
    require_layer_types(config, ["full_attention"] * depth)
    return depth


def norm(
    config: Config, name: str, unit_offset: UnitOffset = "never", width: int | None = None
) -> Norm:
    """A norm as wide as the model, unless `width` is given."""
    return Norm(
        name=name,
        size=width or size(config, "hidden_size"),
        eps=float(config.get("rms_norm_eps", 1e-6)),
        unit_offset=unit_offset,
    )


def attention(config: Config, rotated_share: float = 1.0) -> Attention:
    heads = size(config, "num_attention_heads")
    width = size(config, "hidden_size")
    head_dim = size(config, "head_dim", default=width // heads)
    bias = bool(config.get("attention_bias"))
    return Attention(
        width=width,
        heads=heads,
        kv_heads=size(config, "num_key_value_heads", default=heads),
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=Rope.from_config(config, head_dim, partial=rotated_share),
        qkv_bias=bias,
        output_bias=bias,
    )


def with_qk_norms(config: Config, mixer: Attention, unit_offset: UnitOffset = "never") -> Attention:
    return replace(
        mixer,
        q_norm=norm(config, f"{mixer.name}.q_norm", unit_offset, width=mixer.head_dim),
        k_norm=norm(config, f"{mixer.name}.k_norm", unit_offset, width=mixer.head_dim),
    )


def mlp(config: Config, units_key: str = "intermediate_size") -> Mlp:
    return Mlp(
        units=size(config, units_key),
        width=size(config, "hidden_size"),
        bias=bool(config.get("mlp_bias")),
    )


def experts(config: Config, renormalised_by_default: bool) -> Experts:
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
        raise ArchitectureError("dense layers among those with experts are not supported")
    count_key = "num_experts" if "num_experts" in config else "num_local_experts"
    return Experts(
        count=size(config, count_key),
        active=size(config, "num_experts_per_tok"),
        units=size(config, "moe_intermediate_size"),
        width=size(config, "hidden_size"),
        router=Router(renormalised=bool(config.get("norm_topk_prob", renormalised_by_default))),
    )


def layer(
    config: Config, *, feed_forward: FeedForward, mixer: Mixer, unit_offset: UnitOffset = "never"
) -> Layer:
    """A layer with one norm before each part."""
    return Layer(
        mixer_norm=norm(config, "input_layernorm", unit_offset),
        mixer=mixer,
        feed_forward_norm=norm(config, "post_attention_layernorm", unit_offset),
        feed_forward=feed_forward,
    )


def model(config: Config, layers: Sequence[Layer], unit_offset: UnitOffset = "never") -> ModelSpec:
    max_positions = size(config, "max_position_embeddings")
    for each in layers:
        if isinstance(each.mixer, Attention):
            max_positions = max(max_positions, each.mixer.rope.stretched_positions)
    return ModelSpec(
        vocab=size(config, "vocab_size"),
        width=size(config, "hidden_size"),
        max_positions=max_positions,
        layers=tuple(layers),
        norm=norm(config, "norm", unit_offset),
        tied=bool(config.get("tie_word_embeddings")),
    )
