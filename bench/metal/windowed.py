"""The published models with windows, narrowed so that a short prompt reaches a long one's graph."""

from tests.support.configs import CONFIG_DEEPSEEK_V4_FLASH, CONFIG_GEMMA4_26B, CONFIG_GPT_OSS_20B

from .models import GROUP, Config

MODELS: dict[str, Config] = {
    "gpt-oss-20b": CONFIG_GPT_OSS_20B,
    "Gemma-4-26B-A4B": CONFIG_GEMMA4_26B,
    "DeepSeek-V4-Flash": CONFIG_DEEPSEEK_V4_FLASH,
}
IN_MLX_LM = ("gpt-oss-20b", "Gemma-4-26B-A4B")
CONTEXT = 33  # It passes the window, two of the longest groups and the rows that an indexer keeps.

_VOCAB = 128
_NARROW = {
    "vocab_size": _VOCAB,
    "hidden_size": GROUP,
    "intermediate_size": GROUP,
    "moe_intermediate_size": GROUP,
    "num_attention_heads": 8,
    "sliding_window": 8,
}
# Head sizes and ratios of heads stay wherever they choose Metal's kernel.
_OWN: dict[str, Config] = {
    "gpt-oss-20b": {"num_key_value_heads": 1, "num_local_experts": 8},
    "Gemma-4-26B-A4B": {
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 1,
        "num_experts": 16,
        "num_kv_shared_layers": 0,  # which mlx-lm takes as 20 unless it is told
    },
    "DeepSeek-V4-Flash": {
        "head_dim": GROUP,
        "qk_rope_head_dim": 8,
        "q_lora_rank": GROUP,
        "o_groups": 2,
        "o_lora_rank": GROUP,
        "compress_rate_hca": 16,
        "index_n_heads": 2,
        "index_topk": 4,
        "n_routed_experts": 8,
    },
}


def narrowed(model: str, layers: int | None) -> Config:
    config = dict(MODELS[model])
    for packing in ("quantization_config", "expert_dtype"):
        config.pop(packing, None)
    text = {**config.get("text_config", config), **_NARROW, **_OWN[model]}
    if layers:
        text["num_hidden_layers"] = layers
    if "text_config" in config:
        return config | {"text_config": text, "vocab_size": _VOCAB}
    return text
