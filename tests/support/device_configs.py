"""The configs that `make test-device` gives random weights, in each format."""

from tests.support import configs

FORMATS = {  # as a config's `quantization_config`
    "bfloat16": None,
    "FP8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "4bit": {"quant_method": "awq", "bits": 4, "group_size": 128},
}
# Speed is measured on the first. The second has a use for the experts' kernels.
GPU_MODELS = {"Qwen3.5-27B": configs.CONFIG_27B, "Qwen3.5-35B-A3B": configs.CONFIG_35B}
# These have a use for the other kernels, which are tried in the format that each config states.
PUBLISHED_MODELS = {
    "gpt-oss-20b": configs.CONFIG_GPT_OSS_20B,
    "Gemma 4 26B-A4B": configs.CONFIG_GEMMA4_26B,
    "DeepSeek V4 Flash": configs.CONFIG_DEEPSEEK_V4_FLASH,
}
# A CPU runs the kernels in an interpreter, so its model is small.
CPU_MODELS = {
    "a small hybrid": {
        "model_type": "qwen3_5_moe",
        "vocab_size": 1024,
        "hidden_size": 256,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "max_position_embeddings": 16384,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 256,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
}


def models_for(kind):
    return CPU_MODELS if kind == "cpu" else GPU_MODELS


def in_format(config, name):
    return config | {"quantization_config": FORMATS[name]}
