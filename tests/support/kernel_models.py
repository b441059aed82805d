"""The smallest hybrids that Hopper's kernels serve, with seeded weights in three formats."""

import numpy as np

from tests.support.gpu_formats import checkpoint

_HYBRID = {
    "vocab_size": 64,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [6, 5, 5],
    },
}
MODELS = {
    "hybrid": _HYBRID | {"model_type": "qwen3_5_text", "intermediate_size": 256},
    "experts": _HYBRID
    | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
}
CASES = [
    ("hybrid", "bfloat16"),
    ("hybrid", "fp8-block"),
    ("experts", "bfloat16"),
    ("experts", "awq"),
]
TOKENS = np.random.RandomState(0).randint(64, size=150).tolist()
FIRST_RECORDED = 139  # the logits after this token and each later one


def save(model, weights, folder, dequantised=False):
    made = checkpoint(MODELS[model], "fp8-block" if weights == "bfloat16" else weights)
    for name, tensor in made.plain.items():
        if name.endswith("dt_bias"):  # the heads must remember across chunks
            tensor[:] = [-3, -6]
    if dequantised or weights == "bfloat16":
        return made.save_plain(folder)
    return made.save(folder)
