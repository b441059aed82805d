"""Small random models that mlx-lm's own classes make, and the architectures that stay generic."""

import importlib
import json
import tempfile
from copy import deepcopy
from functools import cache
from pathlib import Path

SMALL = {
    "vocab_size": 832,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
}
# Between them, these have each of mlx-lm's own caches.
GENERIC_MODELS = {
    "gemma": {"rope_theta": 10000.0, "head_dim": 8},  # only plain KV, which resumes anywhere
    "olmo3": {  # a rotating window beside plain KV
        "num_hidden_layers": 3,
        "head_dim": 8,
        "sliding_window": 32,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "rope_theta": 10000.0,
    },
    "mamba": {  # a recurrence, and no KV at all
        "state_size": 8,
        "conv_kernel": 4,
        "time_step_rank": 4,
        "use_bias": False,
        "use_conv_bias": True,
    },
    "falcon_h1": {  # a list of both in each layer
        "num_hidden_layers": 2,
        "mamba_d_ssm": 32,
        "mamba_n_heads": 2,
        "mamba_d_head": 16,
        "mamba_d_state": 64,
        "attention_in_multiplier": 1.0,
        "attention_out_multiplier": 1.0,
        "key_multiplier": 1.0,
        "lm_head_multiplier": 1.0,
        "ssm_out_multiplier": 1.0,
    },
    "llama4": {  # attention within chunks
        "text_config": SMALL
        | {
            "model_type": "llama4_text",
            "num_key_value_heads": 1,
            "head_dim": 4,
            "attention_bias": False,
            "attention_chunk_size": 32,
            "interleave_moe_layer_step": 8,
            "intermediate_size_mlp": 64,
            "num_experts_per_tok": 1,
            "num_local_experts": 2,
            "rope_scaling": None,
            "rope_theta": 10000.0,
            "use_qk_norm": True,
        }
    },
}


def save_random_weights(folder, model_type, options):
    # The benchmarks import this module on machines that have no MLX.
    import mlx.core as mx
    from mlx.utils import tree_flatten, tree_map

    config = SMALL | options | {"model_type": model_type}
    family = importlib.import_module(f"mlx_lm.models.{model_type}")
    mx.random.seed(0)
    weights = family.Model(family.ModelArgs.from_dict(config)).parameters()
    weights = tree_map(lambda w: w + 0.05 * mx.random.normal(w.shape), weights)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(weights)))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@cache
def _saved(name):
    """It is deleted when the process ends."""
    directory = tempfile.TemporaryDirectory()
    options = deepcopy(GENERIC_MODELS[name])
    options.get("text_config", options)["vocab_size"] = 64  # as the golden models have
    save_random_weights(Path(directory.name), name, options)
    return directory


def generic_source(name):
    """A folder with the weights, and no tokenizer."""
    return Path(_saved(name).name)
