"""Small models with random weights that can be served over HTTP."""

import importlib
import json
import shutil

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from tests.support.models import HYBRID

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
# The bias rules out control and byte tokens, so that a reply is text that replays as it came.
REQUEST = {
    "max_tokens": 4,
    "logprobs": True,
    "logit_bias": dict.fromkeys(map(str, range(300)), -100),
}


def random_model(folder, model_type, options):
    """A model that mlx-lm's own classes make, with the tiny hybrid's tokenizer."""
    shutil.copytree(HYBRID, folder)
    config = SMALL | options | {"model_type": model_type}
    family = importlib.import_module(f"mlx_lm.models.{model_type}")
    mx.random.seed(0)
    weights = family.Model(family.ModelArgs.from_dict(config)).parameters()
    weights = tree_map(lambda w: w + 0.05 * mx.random.normal(w.shape), weights)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(weights)))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
