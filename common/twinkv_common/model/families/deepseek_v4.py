"""DeepSeek V4: compressed attention and experts, joined by hyper-connections, and an MTP head.

DeepSeek's configs and files have names of their own, which transformers rewrites. Both are read.
"""

from dataclasses import replace

from ..config_values import Config, number
from ..layers import (
    ClampedSwiglu,
    CompressedAttention,
    Experts,
    HyperConnection,
    HyperHead,
    Indexer,
    Layer,
    MtpHead,
    Router,
)
from ..layout import Layout
from ..options import OptionError, Options, refuse_unimplemented
from ..rope import Rope, rope_dictionary
from ..spec import ModelSpec
from . import parts
from .family import Family

_OPTIONS: Options = {
    "num_key_value_heads": (1,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_traditional": (True,),
    "n_shared_experts": (1,),
    "scoring_func": ("sqrtsoftplus", "sigmoid"),
    "norm_topk_prob": (True,),
    "topk_method": ("noaux_tc",),
    "n_group": (1,),
    "topk_group": (1,),
}

_WINDOW = "sliding_attention"
_SPARSE = "compressed_sparse_attention"
_HEAVY = "heavily_compressed_attention"
_TYPE_BY_RATIO = {0: _WINDOW, 4: _SPARSE, 128: _HEAVY}
_RATE_KEYS = {_SPARSE: "compress_rate_csa", _HEAVY: "compress_rate_hca"}

_LAYOUT = Layout(
    renames=(
        (r"^mtp\.0\.(e_proj|h_proj|enorm|hnorm|norm|hc_head)", r"mtp.\1"),
        (r"^mtp\.0\.(block\.)?", "mtp.layers.0."),
        (r"^embed\.", "embed_tokens."),
        (r"^head\.", "lm_head."),
        (r"\bhc_head[_.](fn|base|scale)$", r"hc_head.hc_\1"),
        (r"\.hc_(attn|ffn)[_.]", r".\1_hc."),
        (r"\.attn_norm\.", ".input_layernorm."),
        (r"\.ffn_norm\.", ".post_attention_layernorm."),
        (r"\.attn\.", ".self_attn."),
        (r"\.attn_sink$", ".sinks"),
        (r"\.wq_([ab])\.", r".q_\1_proj."),
        (r"\.wo_([ab])\.", r".o_\1_proj."),
        (r"\.w(kv|gate)\.", r".\1_proj."),
        (r"\.q_norm\.", ".q_a_norm."),
        (r"\.(self_attn|compressor)\.norm\.", r".\1.kv_norm."),
        (r"\.ape$", ".position_bias"),
        (r"\.self_attn\.indexer\.(compressor\.)?", ".self_attn.compressor.indexer."),
        (r"\.indexer\.weights_proj\.", ".indexer.scorer.weights_proj."),
        (r"\.ffn\.", ".mlp."),
        (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
    ),
    grouped=(r"\.o_a_proj\.",),
    unpacked=(r"\.(compressor|indexer)\.(kv|gate)_proj\.", r"\.weights_proj\."),
    head_matrix="mtp.e_proj.weight",
    packed_head=True,
)


def read(config: Config) -> ModelSpec:
    config = parts.with_defaults(config, {"compress_rate_csa": 4, "compress_rate_hca": 128})
    layers = [
        _layer(config, layer_type, hashed=routing == "hash_moe")
        for layer_type, routing in zip(_layer_types(config), _routing_types(config), strict=True)
    ]
    spec = replace(parts.model(config, layers), hyper_head=_hyper_head(config), layout=_LAYOUT)
    if config.get("num_nextn_predict_layers"):
        return replace(spec, mtp_head=_mtp_head(config))
    return spec


def _layer_types(config: Config) -> list[str]:
    if config.get("layer_types"):
        return parts.layer_types(config, usual=[], known=_TYPE_BY_RATIO.values())
    depth = parts.size(config, "num_hidden_layers")
    ratios = config["compress_ratios"]
    if len(ratios) < depth:
        raise ValueError(f"compress_ratios has {len(ratios)} entries for {depth} layers")
    return [_type_of(ratio) for ratio in ratios[:depth]]


def _type_of(ratio: int) -> str:
    if ratio not in _TYPE_BY_RATIO:
        raise OptionError("compress_ratios", ratio)
    return _TYPE_BY_RATIO[ratio]


def _routing_types(config: Config) -> list[str]:
    hashed = config.get("num_hash_layers", 3)
    depth = parts.size(config, "num_hidden_layers")
    usual = ["hash_moe" if index < hashed else "moe" for index in range(depth)]
    return parts.layer_types(config, usual, known=("hash_moe", "moe"), key="mlp_layer_types")


def _layer(config: Config, layer_type: str, hashed: bool) -> Layer:
    layer = parts.layer(
        config, feed_forward=_experts(config, hashed), mixer=_attention(config, layer_type)
    )
    return replace(
        layer,
        mixer_connection=_connection(config, "attn_hc"),
        feed_forward_connection=_connection(config, "ffn_hc"),
    )


def _attention(config: Config, layer_type: str) -> CompressedAttention:
    attention = CompressedAttention(
        width=parts.size(config, "hidden_size"),
        heads=parts.size(config, "num_attention_heads"),
        head_dim=parts.size(config, "head_dim"),
        query_rank=parts.size(config, "q_lora_rank"),
        output_groups=parts.size(config, "o_groups"),
        output_rank=parts.size(config, "o_lora_rank"),
        window=parts.size(config, "sliding_window"),
        rope=_rope(config, compressed=layer_type != _WINDOW),
        eps=parts.norm_eps(config),
    )
    if attention.heads % attention.output_groups:
        raise ValueError("o_groups does not divide num_attention_heads")
    if layer_type == _WINDOW:
        return attention
    usual_rate = parts.size(config, _RATE_KEYS[layer_type])
    rate = parts.size(dict(config.get("compress_rates", {})), layer_type, default=usual_rate)
    if layer_type == _HEAVY:
        return replace(attention, rate=rate)
    indexer = Indexer(
        heads=parts.size(config, "index_n_heads"),
        head_dim=parts.size(config, "index_head_dim"),
        top_k=parts.size(config, "index_topk"),
    )
    if 2 * len(attention.rope.frequencies) > indexer.head_dim:
        raise ValueError("index_head_dim is less than qk_rope_head_dim")
    return replace(attention, rate=rate, overlap=True, indexer=indexer)


def _rope(config: Config, compressed: bool) -> Rope:
    """Layers that compress have a base of their own, and only they use YaRN, without its gain."""
    stated = rope_dictionary(config)
    if "main" in stated:
        own = parts.nested_rope(config, "compress" if compressed else "main")
    elif compressed:
        own = {"attention_factor": 1.0, **stated, "rope_theta": config["compress_rope_theta"]}
    else:
        own = {}
    refuse_unimplemented(own, {"llama_4_scaling_beta": (0,)})
    head_dim = parts.size(config, "head_dim")
    share = parts.size(config, "qk_rope_head_dim", default=head_dim // 8) / head_dim
    settings = {**config, "rope_parameters": own, "rope_scaling": None}
    return replace(Rope.from_config(settings, head_dim, share), interleaved=True, trailing=True)


def _experts(config: Config, hashed: bool) -> Experts:
    router = Router(
        scoring=config.get("scoring_func", "sqrtsoftplus"),
        renormalised=True,
        scale=number(config, "routed_scaling_factor"),
        float32=True,
    )
    if hashed:
        router = replace(router, hashed_vocab=parts.size(config, "vocab_size"))
    else:
        router = replace(router, selection_bias=True)
    activation = ClampedSwiglu(limit=number(config, "swiglu_limit"))
    shared = parts.mlp(config, "moe_intermediate_size")
    return Experts(
        width=shared.width,
        count=parts.size(config, "n_routed_experts"),
        active=parts.active_experts(config, among="n_routed_experts"),
        units=shared.units,
        router=router,
        activation=activation,
        shared=replace(shared, name="mlp.shared_experts", activation=activation),
        shared_is_gated=False,
    )


def _connection(config: Config, name: str) -> HyperConnection:
    return HyperConnection(
        name=name,
        width=parts.size(config, "hidden_size"),
        streams=parts.size(config, "hc_mult"),
        rounds=parts.size(config, "hc_sinkhorn_iters"),
        eps=number(config, "hc_eps"),
        norm_eps=parts.norm_eps(config),
    )


def _hyper_head(config: Config) -> HyperHead:
    return HyperHead(
        width=parts.size(config, "hidden_size"),
        streams=parts.size(config, "hc_mult"),
        eps=number(config, "hc_eps"),
        norm_eps=parts.norm_eps(config),
    )


def _mtp_head(config: Config) -> MtpHead:
    """DeepSeek's `compress_ratios` go on to the head's layer. Transformers drops that entry."""
    ratios = config.get("compress_ratios", [])[parts.size(config, "num_hidden_layers") :]
    return MtpHead(
        width=parts.size(config, "hidden_size"),
        embedding_norm=parts.norm(config, "enorm"),
        hidden_norm=parts.norm(config, "hnorm"),
        layer=_layer(config, _type_of(ratios[0]) if ratios else _WINDOW, hashed=False),
        hyper_head=_hyper_head(config),
        norm=parts.norm(config, "norm"),
    )


FAMILY = Family(read=read, options=_OPTIONS)
