"""Small random models in the names, layouts and formats in which their makers publish them.

`fixtures/golden/make_published.py` has transformers load these same files. Each tensor's numbers
depend on its published name alone.
"""

import math
import re
import zlib
from dataclasses import replace
from functools import cache, partial

import ml_dtypes
import numpy as np

from tests.support.gpu_formats import LAYOUTS, USUALLY_PLAIN, Checkpoint, with_joined_experts
from twinkv_common.model.families import read_config

_SMALL = {
    "vocab_size": 64,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
_DEEPSEEK_V4 = _SMALL | {
    "model_type": "deepseek_v4",
    "hidden_size": 256,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "sliding_window": 24,
    "compress_ratios": [0, 4, 0],
    "index_n_heads": 2,
    "index_head_dim": 64,
    "index_topk": 16,
    "hc_mult": 2,
    "hc_sinkhorn_iters": 3,
    "hc_eps": 1e-6,
    "n_routed_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "num_hash_layers": 1,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "num_nextn_predict_layers": 1,
    "rope_theta": 100.0,
    "compress_rope_theta": 500.0,
    "expert_dtype": "fp4",
}
_GPT_OSS = _SMALL | _ALTERNATING
_GPT_OSS |= {
    "model_type": "gpt_oss",
    "intermediate_size": 128,  # as in the real models, `down_proj` is square
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "rope_theta": 500.0,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
}
_QWEN3_NEXT = _SMALL | {
    "model_type": "qwen3_next",
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,  # so that queries, keys and values share a block of FP8
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.25,
}
_GEMMA4_TEXT = _SMALL | _ALTERNATING
_GEMMA4_TEXT |= {
    "model_type": "gemma4_text",
    "intermediate_size": 128,
    "global_head_dim": 64,
    "tie_word_embeddings": True,
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
}
_GEMMA4_EXPERTS = _GEMMA4_TEXT | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 3,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}
_GEMMA4_SHARED_KV = _GEMMA4_TEXT | {
    "num_hidden_layers": 4,
    "layer_types": _ALTERNATING["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 64,
    "vocab_size_per_layer_input": 64,
}
_MISTRAL3 = {
    "model_type": "mistral3",
    "tie_word_embeddings": False,
    "vision_config": {"model_type": "pixtral", "hidden_size": 32, "num_hidden_layers": 0},
    "text_config": _SMALL
    | {
        "model_type": "ministral3",
        "intermediate_size": 128,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 32.0,
            "original_max_position_embeddings": 16,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
}
# From transformers' names to DeepSeek's.
_DEEPSEEK_NAMES = {
    "embed_tokens": "embed",
    "lm_head": "head",
    "mtp.layers.0.": "mtp.",
    "mtp.": "mtp.0.",
    "hc_head.hc_": "hc_head_",
    "attn_hc.": "hc_attn_",
    "ffn_hc.": "hc_ffn_",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "compressor.indexer.q_b_proj": "indexer.wq_b",
    "compressor.indexer.scorer": "indexer",
    "compressor.indexer": "indexer.compressor",
    "compressor.kv_norm": "compressor.norm",
    "compressor.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "self_attn": "attn",
    "sinks": "attn_sink",
    "q_a_norm": "q_norm",
    "q_a_proj": "wq_a",
    "q_b_proj": "wq_b",
    "kv_proj": "wkv",
    "o_a_proj": "wo_a",
    "o_b_proj": "wo_b",
    ".mlp.": ".ffn.",
    "e_score_correction_bias": "bias",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def _fp4(random, shape):
    """Two floats to a byte, the first in its lower half, and their values."""
    codes = random.randint(0, 16, shape).astype(np.uint8)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    return codes[..., 0::2] | codes[..., 1::2] << 4, values


def _powers_of_two(random, shape, near):
    powers = 2.0 ** (round(math.log2(near)) + random.randint(-1, 2, shape))
    return powers.astype(ml_dtypes.float8_e8m0fnu)


def _mxfp4(random, *shape):
    data, values = _fp4(random, shape)
    scales = _powers_of_two(random, (*shape[:-1], shape[-1] // 32), 0.25 / math.sqrt(shape[-1]))
    weights = values * scales.astype(np.float32).repeat(32, -1)
    return {"weight": data.view(np.int8), "scale": scales}, weights


def _fp8_in_powers_of_two(random, outputs, inputs):
    values = (64 * random.standard_normal((outputs, inputs))).astype(ml_dtypes.float8_e4m3fn)
    scales = _powers_of_two(random, (outputs // 128, inputs // 128), 1 / 64 / math.sqrt(inputs))
    weights = values.astype(np.float32) * scales.astype(np.float32).repeat(128, 0).repeat(128, 1)
    return {"weight": values, "scale": scales}, weights


def _static_fp8(random, outputs, inputs):
    parts, weights = LAYOUTS["fp8-tensor"].make(random, outputs, inputs)
    parts["weight_scale_inv"] = parts.pop("weight_scale")
    return parts | {"activation_scale": np.float32(0.1)}, weights


def _modelopt_nvfp4(random, outputs, inputs):
    data, values = _fp4(random, (outputs, inputs))
    scales = random.uniform(100, 400, (outputs, inputs // 16)).astype(ml_dtypes.float8_e4m3fn)
    outer = np.float32(random.uniform(0.001, 0.002) / math.sqrt(inputs))
    parts = {"weight": data, "weight_scale": scales, "weight_scale_2": outer}
    weights = values * (scales.astype(np.float32) * outer).repeat(16, -1)
    return parts | {"input_scale": np.float32(0.1)}, weights


def _random(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


def _checkpoint(config, settings, weights, packers):
    """`packers` has a way to pack the matrices whose names each pattern is the first to match."""
    stored, plain = {}, {}
    for name, weight in weights.items():
        random = _random(name)
        found = [pack for pattern, pack in packers.items() if re.search(pattern, name)]
        if weight.role == "matrix" and found and found[0]:
            parts, plain[name] = found[0](random, *weight.shape)
            stored |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
        elif weight.role == "indices":
            order = random.random((weight.shape[0], 3)).argsort()
            stored[name] = plain[name] = order[:, : weight.shape[1]]
        else:
            tensor = random.standard_normal(weight.shape)
            if weight.role == "vector":
                tensor = 0.5 + 0.2 * tensor
            else:
                tensor /= math.sqrt(weight.shape[-1])
            stored[name] = plain[name] = tensor.astype(np.float32)
    return Checkpoint(config | {"quantization_config": settings}, stored, plain)


def _declared(config, prefix="model."):
    weights = replace(read_config(config), mtp=True).weights
    return {
        name if name.startswith(("mtp.", "lm_head.")) else prefix + name: weight
        for name, weight in weights.items()
    }


def _with_a_tensor_for_each_expert(weights):
    own = {name: weight for name, weight in weights.items() if ".switch_mlp." not in name}
    for name in weights.keys() - own.keys():
        experts, *shape = weights[name].shape
        for expert in range(experts):
            each = replace(weights[name], shape=tuple(shape))
            own[name.replace("switch_mlp", f"experts.{expert}")] = each
    return own


def _joined(weights, first, second, fused, axis):
    """In place of each pair, one with the outputs of both. Random outputs need no order."""
    own = dict(weights)
    for name in [name for name in weights if first in name]:
        shape = list(own.pop(name).shape)
        shape[axis] += own.pop(name.replace(first, second)).shape[axis]
        own[name.replace(first, fused)] = replace(weights[name], shape=tuple(shape))
    return own


def _with_gate_up_proj(weights):
    weights = _joined(weights, "switch_mlp.gate_", "switch_mlp.up_", "switch_mlp.gate_up_", axis=1)
    names = {r"switch_mlp\.(\w+)\.weight": r"experts.\1", r"switch_mlp\.(\w+)\.": r"experts.\1_"}
    for pattern, replacement in names.items():
        weights = {re.sub(pattern, replacement, name): each for name, each in weights.items()}
    return weights


def _deepseek_v4():
    weights = _with_a_tensor_for_each_expert(_declared(_DEEPSEEK_V4, prefix=""))
    for old, new in _DEEPSEEK_NAMES.items():
        weights = {name.replace(old, new): weight for name, weight in weights.items()}
    packers = {
        r"\.experts\.": _mxfp4,
        r"shared_experts|attn\.w|indexer\.wq_b|\.[eh]_proj": _fp8_in_powers_of_two,
    }
    settings = LAYOUTS["fp8-block"].settings | {"fmt": "e4m3", "scale_fmt": "ue8m0"}
    return _checkpoint(_DEEPSEEK_V4, settings, weights, packers)


def _gpt_oss():
    weights = _with_gate_up_proj(_declared(_GPT_OSS))
    made = _checkpoint(_GPT_OSS, {"quant_method": "mxfp4"}, weights, {})
    for name in [name for name in weights if name.endswith("_proj")]:
        parts, values = _mxfp4(_random(name), *made.stored.pop(name).shape)
        scales = parts["scale"].view(np.uint8)
        made.stored[f"{name}_blocks"] = parts["weight"].view(np.uint8).reshape(*scales.shape, 16)
        made.stored[f"{name}_scales"] = scales
        made.plain[name] = values.swapaxes(1, 2)
    return made


def _qwen3_next(layout):
    weights = _with_a_tensor_for_each_expert(_declared(_QWEN3_NEXT))
    weights = _joined(weights, "in_proj_qkv.", "in_proj_z.", "in_proj_qkvz.", axis=0)
    weights = _joined(weights, "in_proj_b.", "in_proj_a.", "in_proj_ba.", axis=0)
    settings, make = LAYOUTS[layout]
    # AWQ's words then have outputs of both `in_proj_a` and `in_proj_b`.
    packed_gates = make if layout == "awq" else None
    packers = {"in_proj_ba": packed_gates, rf"{USUALLY_PLAIN}|\.gate\.": None, "": make}
    return _checkpoint(_QWEN3_NEXT, settings, weights, packers)


def _gemma4(text_config):
    """Layers that share KV still have their own tensors for it in Google's files."""
    config = {"model_type": "gemma4", "text_config": text_config, "vocab_size": 64}
    unshared = config | {"text_config": text_config | {"num_kv_shared_layers": 0}}
    weights = _with_a_tensor_for_each_expert(_declared(unshared, prefix="model.language_model."))
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    settings["ignore"] = ["model.language_model.layers.*.self_attn*", "*per_layer*"]
    made = _checkpoint(config, settings, weights, {r"\.(mlp|experts)\.": _modelopt_nvfp4})
    return made._replace(plain=with_joined_experts(made.plain))


def _mistral3():
    weights = {f"language_model.{name}": each for name, each in _declared(_MISTRAL3).items()}
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    return _checkpoint(_MISTRAL3, settings, weights, {r"_proj\.": _static_fp8})


def modelopt_mix():
    """As NVIDIA's Qwen3.6: FP8 in the mixers, and NVFP4 in the MLPs and the output matrix."""
    config = _QWEN3_NEXT | {"model_type": "qwen3_5_moe"}
    weights = _with_a_tensor_for_each_expert(_declared(config, prefix="model.language_model."))
    weights = {name: weight for name, weight in weights.items() if not name.startswith("mtp.")}
    algorithms = {
        r"attn\.(\w+_proj|in_proj_qkv|in_proj_z)\.": "FP8",
        r"mlp\..*_proj\.|lm_head": "W4A16_NVFP4",
    }
    listed = {
        name.removesuffix(".weight"): {"quant_algo": algorithm}
        for pattern, algorithm in algorithms.items()
        for name in weights
        if re.search(pattern, name)
    }
    settings = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": listed,
    }
    packers = dict(zip(algorithms, (LAYOUTS["fp8-tensor"].make, _modelopt_nvfp4), strict=True))
    return _checkpoint(config, settings, weights, packers)


RELEASES = {
    "deepseek_v4": _deepseek_v4,
    "gpt_oss": _gpt_oss,
    "qwen3_next-fp8": partial(_qwen3_next, "fp8-block"),
    "qwen3_next-awq": partial(_qwen3_next, "awq"),
    "gemma4_moe-nvfp4": partial(_gemma4, _GEMMA4_EXPERTS),
    "gemma4_shared_kv-nvfp4": partial(_gemma4, _GEMMA4_SHARED_KV),
    "mistral3": _mistral3,
}


@cache
def release(name):
    """Tests share it, and so must not change it."""
    return RELEASES[name]()
