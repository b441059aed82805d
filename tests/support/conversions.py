"""Tiny random models, and their conversions by mlx-lm's own `convert`."""

import importlib
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import Mock, patch

import mlx.core as mx
import numpy as np
from mlx_lm import utils

from tests.support.engine_checks import TOKENS
from tests.support.gpu_formats import MODELS, checkpoint, save_model, with_joined_experts

_HYBRID = MODELS["experts"] | {"hidden_size": 128, "model_type": "qwen3_5_moe"}
CONFIGS = {
    "dense": MODELS["dense"] | {"hidden_size": 128, "intermediate_size": 256},
    "hybrid": {key: value for key, value in _HYBRID.items() if "expert" not in key}
    | {"model_type": "qwen3_5", "intermediate_size": 128},
    "mixture": _HYBRID,
}


def by_module(path, module):
    """Every mode, and several widths and groups, with a gate and an up projection that differ."""
    choices = {
        "embed_tokens": {"mode": "nvfp4"},
        "lm_head": {"bits": 5, "group_size": 128},
        "q_proj": {"mode": "mxfp8"},
        "k_proj": {"bits": 2, "group_size": 32},
        "v_proj": False,
        "gate_proj": {"mode": "mxfp4", "bits": 4, "group_size": 32},
        "up_proj": {"bits": 3},
        "down_proj": {"bits": 6, "group_size": 32},
    }
    return choices.get(path.rpartition(".")[2], True)


FORMATS = {  # as options of `convert`
    **{f"{bits}-bit": {"q_bits": bits} for bits in (1, 2, 3, 4, 5, 6, 8)},
    **{mode: {"q_mode": mode} for mode in ("mxfp4", "nvfp4", "mxfp8")},
    **{
        recipe: {"quant_predicate": recipe}
        for recipe in ("mixed_2_6", "mixed_3_4", "mixed_3_6", "mixed_4_6")
    },
    "by module": {"quant_predicate": by_module},
    "plain": {"quantize": False},
}

_scratch = TemporaryDirectory()


@cache
def original(model):
    """In float32, and with its experts joined, as Qwen publishes them."""
    tensors = with_joined_experts(checkpoint(CONFIGS[model], "fp8-tensor").plain)
    return save_model(Path(_scratch.name) / model, CONFIGS[model], tensors)


def conversion(model, format_name, dtype="float32"):
    """A folder that tests share, and so must not change."""
    folder = Path(_scratch.name) / f"{model}-{format_name}-{dtype}"
    if not folder.exists():
        convert(original(model), folder, dtype=dtype, **{"quantize": True} | FORMATS[format_name])
    return folder


def convert(source, folder, **options):
    """These models have no tokenizer, and need no model card."""
    converter = importlib.import_module("mlx_lm.convert")
    with patch.object(utils, "load_tokenizer", Mock()), patch.object(utils, "create_model_card"):
        converter.convert(str(source), folder, **options)


@cache
def stock_logits(folder, dtype=None):
    """What stock mlx-lm gives where `last_logits` looks, in the stored type or in `dtype`."""
    model, _ = utils.load_model(folder)
    tokens = mx.array([TOKENS])
    if dtype:
        model.set_dtype(getattr(mx, dtype))
        # An embedding in one of MLX's float formats would give bfloat16.
        embeddings = model.model.embed_tokens(tokens).astype(getattr(mx, dtype))
        logits = model(tokens, input_embeddings=embeddings)
    else:
        logits = model(tokens)
    return np.array(logits[0, -4:].astype(mx.float32))[[0, 2, 3]]
