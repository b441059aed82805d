"""Loads a checkpoint into mlx-lm's model classes."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx_lm.models import llama, qwen3, qwen3_5
from mlx_lm.utils import load_config

from twinkv_common.errors import StartupError
from twinkv_common.spec import ModelSpec

_FAMILIES: dict[str, Any] = {"llama": llama, "qwen3": qwen3, "qwen3_5": qwen3_5}


class _Head(Module):
    """Qwen3.5's MTP head, which mlx-lm leaves out."""

    def __init__(self, args: Any, weights: dict[str, mx.array], dtype: mx.Dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fc = Linear(2 * args.hidden_size, args.hidden_size, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            RMSNorm(args.hidden_size, eps=args.rms_norm_eps) for _ in range(3)
        )
        self.layers = [qwen3_5.DecoderLayer(args, args.full_attention_interval - 1)]
        self.load_weights([(k, v.astype(dtype) + int("norm" in k)) for k, v in weights.items()])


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
        weights |= mx.load(str(path), format="safetensors")  # type: ignore[arg-type]
    head = {k.partition("mtp.")[2]: v for k, v in weights.items() if "mtp." in k}
    weights = model.sanitize(
        {k: v.astype(mx.float32 if k.endswith("A_log") else dtype) for k, v in weights.items()}
    )
    try:
        model.load_weights(list(weights.items()))
        if spec.mtp:
            model.language_model.mtp = _Head(model.language_model.args, head, dtype)
    except ValueError as error:
        cause = " ".join(str(error).split())[:200]
        raise StartupError(
            f"the weights do not fit config.json ({cause}): get the model again"
        ) from error
    model.eval()
    mx.eval(model.parameters())
    return model.language_model if spec.architecture == "qwen3_5" else model
