"""Gemma 4's text models: Gemma 3's layers, with larger heads in those that have full attention.

Its norms scale by their weights alone. The 26B has experts beside each MLP. In E2B and E4B, every
layer has an input of its own, and the last layers attend over the keys and values of earlier ones.
"""

from dataclasses import replace

from ..config_values import Config, flag
from ..layers import Attention, Experts, InputGate, Layer, LayerEmbeddings, MlpAndExperts, Router
from ..layout import Layout
from ..options import ANY, UNSET, OptionError
from ..spec import ModelSpec
from . import gemma3, parts
from .family import Family

_DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "sliding_window_pattern": 6,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 0,
}
_UNIFIED_DEFAULTS = {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
_USUAL_ROPES = {
    "sliding_attention": {"rope_theta": 10_000.0},
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1_000_000.0,
        "partial_rotary_factor": 0.25,
    },
}
_LAYOUT = Layout(unpacked=(r"\.router\.",))
_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}


def read(config: Config) -> ModelSpec:
    config = parts.with_defaults(config, _DEFAULTS)
    layers = [_layer(config, attention) for attention in _attentions(config)]
    spec = replace(gemma3.model(config, layers, "never"), layout=_LAYOUT)
    if config["hidden_size_per_layer_input"]:
        return _with_layer_inputs(config, spec)
    return spec


def read_unified(config: Config) -> ModelSpec:
    """The 12B, which has no vision encoder, has the same text model with other defaults."""
    return read(parts.with_defaults(config, _UNIFIED_DEFAULTS))


def _attentions(config: Config) -> list[Attention]:
    period = parts.size(config, "sliding_window_pattern")
    layer_types = parts.interleaved_types(config, "sliding_attention", period)
    if layer_types[-1] != "full_attention":  # transformers overrules that, and mlx-lm does not
        raise OptionError("layer_types", f"{layer_types[-1]} last")
    shared = config["num_kv_shared_layers"]
    first_shared = len(layer_types) - shared
    if shared < 0:
        raise ValueError(f"num_kv_shared_layers is {shared!r}")
    attentions: list[Attention] = []
    sources: dict[str, int] = {}  # the last layer of each type that has keys and values
    for index, layer_type in enumerate(layer_types):
        if index < first_shared:
            sources[layer_type] = index
            attentions.append(_attention(config, index, layer_type))
        elif layer_type in sources:
            source = sources[layer_type]
            attentions.append(replace(attentions[source], kv_layer=source))
        else:
            raise OptionError("num_kv_shared_layers", shared)
    return attentions


def _attention(config: Config, index: int, layer_type: str) -> Attention:
    rope = parts.nested_rope(config, layer_type) or _USUAL_ROPES[layer_type]
    own = {**config, **_head_sizes(config, index, layer_type), "rope_parameters": rope}
    attention = parts.with_qk_norms(config, parts.attention(own))
    v_norm = parts.norm(config, f"{attention.name}.v_norm", width=attention.head_dim)
    attention = replace(attention, scale=1.0, v_norm=replace(v_norm, weighted=False))
    if layer_type == "sliding_attention":
        return replace(attention, window=parts.size(config, "sliding_window"))
    return replace(attention, values_from_keys=flag(config, "attention_k_eq_v"))


def _head_sizes(config: Config, index: int, layer_type: str) -> Config:
    """Where a layer differs from the config. Transformers rewrites the published keys by layer."""
    if "per_layer_config" in config:
        by_index = {int(key): own for key, own in dict(config["per_layer_config"]).items()}
        own = dict(by_index.get(index, {}))
        for key in own.keys() - _PER_LAYER_KEYS:
            raise OptionError(f"per_layer_config.{index}.{key}", own[key])
        return own
    if layer_type == "sliding_attention":
        return {}
    own = {"head_dim": parts.size(config, "global_head_dim")}
    if flag(config, "attention_k_eq_v") and "num_global_key_value_heads" in config:
        own["num_key_value_heads"] = parts.size(config, "num_global_key_value_heads")
    return own


def _layer(config: Config, attention: Attention) -> Layer:
    if flag(config, "use_double_wide_mlp") and attention.kv_layer is not None:
        config = {**config, "intermediate_size": 2 * parts.size(config, "intermediate_size")}
    layer = replace(gemma3.layer(config, attention, "never"), scaled=True)
    if flag(config, "enable_moe_block"):
        return _with_experts(config, layer)
    return layer


def _with_experts(config: Config, layer: Layer) -> Layer:
    experts = Experts(
        name="switch_mlp",
        width=parts.size(config, "hidden_size"),
        count=parts.size(config, "num_experts"),
        active=parts.active_experts(config, "top_k_experts", among="num_experts"),
        units=parts.size(config, "moe_intermediate_size"),
        router=Router(name="router.proj", scoring="softmax_of_chosen"),
        activation="gelu_tanh",
    )
    both = MlpAndExperts(
        mlp_norm=parts.norm(config, "pre_feedforward_layernorm"),
        mlp=gemma3.mlp(config),
        mlp_output_norm=parts.norm(config, "post_feedforward_layernorm_1"),
        experts_norm=parts.norm(config, "pre_feedforward_layernorm_2"),
        experts=experts,
        experts_output_norm=parts.norm(config, "post_feedforward_layernorm_2"),
    )
    return replace(layer, feed_forward_norm=None, feed_forward=both)


def _with_layer_inputs(config: Config, spec: ModelSpec) -> ModelSpec:
    if config.get("vocab_size_per_layer_input", spec.vocab) != spec.vocab:
        raise OptionError("vocab_size_per_layer_input", config["vocab_size_per_layer_input"])
    size = parts.size(config, "hidden_size_per_layer_input")
    gate = InputGate(
        width=spec.width,
        size=size,
        activation="gelu_tanh",
        norm=parts.norm(config, "post_per_layer_input_norm"),
    )
    embeddings = LayerEmbeddings(
        width=spec.width,
        layers=len(spec.layers),
        size=size,
        norm=parts.norm(config, "per_layer_projection_norm", width=size),
    )
    layers = tuple(replace(layer, input_gate=gate) for layer in spec.layers)
    return replace(spec, layers=layers, layer_embeddings=embeddings)


FAMILY = Family(
    read=read,
    sampling=gemma3.FAMILY.sampling,
    options={
        **gemma3.FAMILY.options,
        "use_bidirectional_attention": (False, "vision"),
        "per_layer_config": ANY,
        "rope_scaling": UNSET,
    },
    generic_options=("rope_parameters", "layer_types", "vocab_size_per_layer_input"),
    other_formats_are_generic=True,
)
UNIFIED = replace(FAMILY, read=read_unified)
