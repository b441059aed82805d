"""Loads a checkpoint into mlx-lm's model classes."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.models import llama, qwen3, qwen3_5
from mlx_lm.utils import load_config

from twinkv_common.errors import StartupError
from twinkv_common.spec import ModelSpec

_FAMILIES: dict[str, Any] = {"llama": llama, "qwen3": qwen3, "qwen3_5": qwen3_5}


def load_model(files: list[Path], spec: ModelSpec, dtype: mx.Dtype) -> Any:
    """The text model: its `model` has the layers, and `lm_head` is there unless tied.

    mlx-lm's own loader reads every `model*.safetensors` whatever the index says, and adds
    Qwen3.5's 1 to the norms before any cast, which rounds them to the stored precision.
    """
    config = load_config(files[0].parent)
    config |= config.pop("text_config", {})
    # Where mlx-lm's defaults differ from those of transformers, follow the spec.
    config |= {
        "tie_word_embeddings": spec.tied,
        "head_dim": spec.head_dim,
        "rms_norm_eps": spec.norm_eps,
    }
    family = _FAMILIES[spec.architecture]
    model = family.Model(family.ModelArgs.from_dict(config))
    weights: dict[str, Any] = {}
    for path in files:
        weights |= mx.load(str(path))  # type: ignore[arg-type]
    weights = model.sanitize(
        {k: v.astype(mx.float32 if k.endswith("A_log") else dtype) for k, v in weights.items()}
    )
    try:
        model.load_weights(list(weights.items()))
    except ValueError as error:
        cause = " ".join(str(error).split())[:200]
        raise StartupError(
            f"the weights do not fit config.json ({cause}): get the model again"
        ) from error
    model.eval()
    mx.eval(model.parameters())
    return model.language_model if spec.architecture == "qwen3_5" else model
