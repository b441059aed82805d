"""The parts that families share, read from the keys that most configs use."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ..config_values import Config, dictionary, flag, number
from ..layers import (
    Attention,
    CompressedAttention,
    Experts,
    FeedForward,
    Layer,
    Mixer,
    Mlp,
    Norm,
    QueryScale,
    Router,
)
from ..options import OptionError
from ..rope import Rope, rope_dictionary
from ..spec import ModelSpec
from ..tensors import UnitOffset


def size(config: Config, key: str, default: int | None = None) -> int:
    """A positive integer, which the config must have unless there is a default."""
    value = config[key] if default is None else config.get(key) or default
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{key} is {value!r}")
    return value


def with_defaults(config: Config, defaults: Config) -> Config:
    """A null counts as absent."""
    return {**defaults, **{key: value for key, value in config.items() if value is not None}}


def layer_types(
    config: Config, usual: list[str], known: Collection[str], key: str = "layer_types"
) -> list[str]:
    """The config's list of one name for each layer, or else the family's usual one."""
    depth = size(config, "num_hidden_layers")
    names = config.get(key) or usual
    if len(names) != depth:
        raise ValueError(f"{key} has {len(names)} entries for {depth} layers")
    for name in names:
        if name not in known:
            raise OptionError(key, name)
    return names


def interleaved_types(config: Config, other: str, period: int) -> list[str]:
    """Layer types of which, unless the config lists them, one in `period` has full attention."""
    depth = size(config, "num_hidden_layers")
    usual = [other if (index + 1) % period else "full_attention" for index in range(depth)]
    return layer_types(config, usual, known=(other, "full_attention"))


def require_full_attention(config: Config) -> None:
    usual = ["full_attention"] * size(config, "num_hidden_layers")
    layer_types(config, usual, known=("full_attention",))


def nested_rope(config: Config, label: str) -> Config:
    """One of the RoPE dictionaries of a model that has several, or nothing if it states none."""
    nested = dictionary(config, "rope_parameters")
    if nested and label not in nested:
        raise OptionError(f"rope_parameters without {label}", nested)
    return nested.get(label) or {}


def norm_eps(config: Config) -> float:
    return number(config, "rms_norm_eps", default=1e-6)


def norm(
    config: Config, name: str, unit_offset: UnitOffset = "never", width: int | None = None
) -> Norm:
    """A norm as wide as the model, unless `width` is given."""
    return Norm(
        name=name,
        size=width or size(config, "hidden_size"),
        eps=norm_eps(config),
        unit_offset=unit_offset,
    )


def attention(config: Config, rotated_share: float = 1.0) -> Attention:
    heads = size(config, "num_attention_heads")
    width = size(config, "hidden_size")
    head_dim = size(config, "head_dim", default=width // heads)
    bias = flag(config, "attention_bias")
    return Attention(
        width=width,
        heads=heads,
        kv_heads=size(config, "num_key_value_heads", default=heads),
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=Rope.from_config(config, head_dim, partial=rotated_share),
        query_scale=_query_scale(config),
        qkv_bias=bias,
        output_bias=bias,
    )


def _query_scale(config: Config) -> QueryScale | None:
    rope = rope_dictionary(config)
    if not rope.get("llama_4_scaling_beta"):
        return None
    period = size(rope, "original_max_position_embeddings")
    return QueryScale(beta=float(rope["llama_4_scaling_beta"]), period=period)


def may_be_tied(config: Config) -> bool:
    """If both levels of a config say no, files with no output matrix are incomplete."""
    levels = (config, config.get("top_level", config))
    return any(flag(level, "tie_word_embeddings", default=True) for level in levels)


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
        bias=flag(config, "mlp_bias"),
    )


def active_experts(config: Config, key: str = "num_experts_per_tok", *, among: str) -> int:
    if size(config, key) > size(config, among):
        raise ValueError(f"{key} is more than {among}")
    return size(config, key)


def experts(config: Config, renormalised_by_default: bool) -> Experts:
    count_key = "num_experts" if "num_experts" in config else "num_local_experts"
    return Experts(
        count=size(config, count_key),
        active=active_experts(config, among=count_key),
        units=size(config, "moe_intermediate_size"),
        width=size(config, "hidden_size"),
        router=Router(renormalised=flag(config, "norm_topk_prob", renormalised_by_default)),
    )


def dense_or_experts(config: Config, moe: Experts) -> list[FeedForward]:
    """Each layer's feed-forward part, in a model that may keep some of them dense."""
    dense = config.get("mlp_only_layers") or []
    step = size(config, "decoder_sparse_step", default=1)
    return [
        mlp(config) if index in dense or (index + 1) % step else moe
        for index in range(size(config, "num_hidden_layers"))
    ]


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
        if isinstance(each.mixer, Attention | CompressedAttention):
            max_positions = max(max_positions, each.mixer.rope.stretched_positions)
    return ModelSpec(
        vocab=size(config, "vocab_size"),
        width=size(config, "hidden_size"),
        max_positions=max_positions,
        layers=tuple(layers),
        norm=norm(config, "norm", unit_offset),
        tied=flag(config, "tie_word_embeddings"),
    )
