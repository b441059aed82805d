"""Loads a checkpoint into mlx-lm's model classes."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx.nn.layers.quantized import quantize
from mlx_lm.models import llama, qwen3, qwen3_5
from mlx_lm.utils import load_config

from twinkv_common.errors import StartupError
from twinkv_common.quantization import Packing, plain_name
from twinkv_common.spec import ModelSpec

_FAMILIES: dict[str, Any] = {"llama": llama, "qwen3": qwen3, "qwen3_5": qwen3_5}


class _Head(Module):
    """Qwen3.5's MTP head, which mlx-lm leaves out."""

    def __init__(self, args: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fc = Linear(2 * args.hidden_size, args.hidden_size, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            RMSNorm(args.hidden_size, eps=args.rms_norm_eps) for _ in range(3)
        )
        self.layers = [qwen3_5.DecoderLayer(args, args.full_attention_interval - 1)]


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
    for name, value in weights.items():
        if value.dtype != mx.uint32:
            weights[name] = value.astype(mx.float32 if name.endswith("A_log") else dtype)
    head = {k.partition("mtp.")[2]: v for k, v in weights.items() if "mtp." in k}
    weights = model.sanitize(weights)
    if spec.mtp:
        model.language_model.mtp = _Head(model.language_model.args)
        weights |= {f"language_model.mtp.{k}": v + 1 if "norm" in k else v for k, v in head.items()}
    del head
    _pack(model, weights, spec)
    try:
        model.load_weights(list(weights.items()))
    except ValueError as error:
        cause = " ".join(str(error).split())[:200]
        raise StartupError(
            f"the weights do not fit config.json ({cause}): get the model again"
        ) from error
    # All is lazy until here, so only one tensor at a time is held in its stored form.
    for value in sorted(weights.values(), key=lambda value: -value.size):
        mx.eval(value)
    mx.clear_cache()
    model.eval()
    return model.language_model if spec.architecture == "qwen3_5" else model


def _pack(model: Any, weights: dict[str, Any], spec: ModelSpec) -> None:
    """Quantise what `--quantize` asks for, and swap in a packed module for each packed matrix."""
    wanted = spec.packed_at_load()
    for name in list(weights):
        if (packing := wanted.get(plain_name(name))) and not weights[name].shape[
            -1
        ] % packing.group:
            parts = (name.removesuffix("weight") + part for part in ("weight", "scales", "biases"))
            weights |= zip(
                parts, mx.quantize(weights[name], packing.group, packing.bits), strict=True
            )

    def settings(path: str, module: Any) -> bool | dict[str, int]:
        parts = [weights.get(f"{path}.{part}") for part in ("weight", "scales")]
        if not (sizes := [part.shape[-1] for part in parts if part is not None])[1:]:
            return False
        bits, group = Packing.of(path, module.weight.shape[-1], *sizes)
        return {"bits": bits, "group_size": group}

    quantize(model, class_predicate=settings)
