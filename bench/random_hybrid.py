"""Random weights in the shape of Qwen3.5-0.8B: `python -m bench.random_hybrid FOLDER`.

It costs what the real model does, and says nothing of sense. Its tokenizer is SmolLM2's.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from twinkv_common.model.families import read_config
from twinkv_server.model_files import ModelFiles
from twinkv_server.runtime.model import Model

_CONFIG = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    donor = ModelFiles.find("HuggingFaceTB/SmolLM2-135M-Instruct")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(donor.folder / name, folder / name)
    (folder / "config.json").write_text(json.dumps(_CONFIG, indent=1))
    rng, tensors = np.random.default_rng(0), {}
    for name, weight in read_config(_CONFIG).weights.items():
        shape = weight.shape
        tensors[f"model.{name}"] = (0.02 * rng.standard_normal(shape, np.float32)).astype(bfloat16)
    # Only whole words can win, so that every server streams a chunk for every token.
    piece = Model.load(donor).tokenizer.piece
    embedding = tensors["model.embed_tokens.weight"]
    embedding[[not piece(n).strip().isalpha() for n in range(len(embedding))]] /= 16
    save_file(tensors, folder / "model.safetensors")


if __name__ == "__main__":
    main()
