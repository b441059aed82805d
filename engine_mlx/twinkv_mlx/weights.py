"""Loads a checkpoint, or one rank's part of it, into mlx-lm's model classes."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx.nn.layers.quantized import quantize
from mlx_lm.models import llama, qwen3, qwen3_5, qwen3_moe

from twinkv_common.errors import StartupError
from twinkv_common.model.quantization import Packing, plain_name
from twinkv_common.model.sharding import Sharding
from twinkv_common.model.spec import ModelSpec
from twinkv_common.model.stored_weights import needs_unit_offset, stacked_experts


class _Head(Module):
    """Qwen3.5's MTP head, which mlx-lm leaves out."""

    def __init__(self, args: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fc = Linear(2 * args.hidden_size, args.hidden_size, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            RMSNorm(args.hidden_size, eps=args.rms_norm_eps) for _ in range(3)
        )
        self.layers = [qwen3_5.DecoderLayer(args, args.full_attention_interval - 1)]


def load_model(files: list[Path], sharding: Sharding, rank: int, dtype: mx.Dtype) -> Any:
    """The text model: its `model` has the layers, and `lm_head` is there unless tied.

    mlx-lm's own loader reads every `model*.safetensors` whatever the index says, and adds
    Qwen3.5's 1 to the norms before any cast, which rounds them to the stored precision.
    """
    stored: dict[str, Any] = {}
    for file in files:
        found: Any = mx.load(str(file), format="safetensors")
        stored |= {plain_name(name): value for name, value in found.items()}
    spec, weights, packings = sharding.spec, dict[str, mx.array](), {}
    shapes, own_shapes = spec.tensor_shapes(), sharding.local.tensor_shapes()
    to_pack = spec.packed_at_load()
    # An MLX conversion is known by its convolutions.
    converted = any(v.shape[-1] == 1 for k, v in stored.items() if k.endswith("conv1d.weight"))
    # The largest first, and one at a time, so that there is room for its stored form.
    for name, shape in sorted(shapes.items(), key=lambda item: -item[1][0] * item[1][-1]):
        module, parts = name.removesuffix(".weight"), _read(stored, name, shape)
        parts = [sharding.part(name, part, rank, mx.concatenate) for part in parts]
        parts = [
            p if p.dtype == mx.uint32 else p.astype(mx.float32 if "A_log" in name else dtype)
            for p in parts
        ]
        if needs_unit_offset(name, spec, converted):
            parts[0] += 1
        if packing := to_pack.get(name):
            parts = list(mx.quantize(parts[0], packing.group, packing.bits))
        path = name if name.startswith(("lm_head", "mtp")) else f"model.{name}"
        if len(parts) > 1:
            bits, group = Packing.of(
                module, own_shapes[name][-1], parts[0].shape[-1], parts[1].shape[-1]
            )
            packings[path.removesuffix(".weight")] = {"bits": bits, "group_size": group}
        # A slice would keep the whole tensor alive.
        mx.eval(parts := [mx.contiguous(p * 1 if sharding.tp_size > 1 else p) for p in parts])
        stem = path.removesuffix("weight")
        weights |= dict(zip([path, f"{stem}scales", f"{stem}biases"], parts, strict=False))
    model = _build(sharding.local)
    quantize(model, class_predicate=lambda path, _: packings.get(path, False))
    model.load_weights(list(weights.items()))
    mx.clear_cache()
    model.eval()
    return model


def _read(stored: dict[str, Any], name: str, shape: tuple[int, ...]) -> list[mx.array]:
    """The tensor, or its words, scales and biases. They leave `stored`, which would keep them."""
    module, value = name.removesuffix(".weight"), stored.pop(name, None)
    if value is None:
        # The first half of a fused tensor leaves it for the second.
        is_first = (
            ".gate_proj" in name
            and f"{module.partition('.switch')[0]}.experts.gate_up_proj" in stored
        )
        value = stacked_experts(
            name, stored, stored.__getitem__ if is_first else stored.pop, mx.stack
        )
    parts = [
        value,
        *(
            stored.pop(f"{module}.{p}", None)
            for p in ("scales", "biases")
            if value is not None and value.dtype == mx.uint32
        ),
    ]
    if any(part is None for part in parts):
        raise StartupError(f"the weights lack {name}, or a part of it: get the model again")
    if name.endswith("conv1d.weight"):
        shape, parts = (shape[0], shape[2], 1), [value.reshape(len(value), -1, 1)]
    known = slice(-1 if len(parts) > 1 else None)  # `Packing` checks a packed row
    if any(part.shape[known] != shape[known] for part in parts):
        raise StartupError(
            f"{name} has shape {value.shape}, but config.json implies {shape}: get the model again"
        )
    return parts


def _build(spec: ModelSpec) -> Any:
    """From the spec, whose sizes may be one rank's. `Forward` applies the positions itself."""
    config: dict[str, Any] = {
        "model_type": spec.architecture,
        "vocab_size": spec.vocab,
        "hidden_size": spec.width,
        "intermediate_size": spec.mlp_width,
        "num_hidden_layers": len(spec.recurrent_layers),
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "rms_norm_eps": spec.norm_eps,
        "max_position_embeddings": spec.max_positions,
        "rope_theta": 10000.0,
        "tie_word_embeddings": spec.tied,
        "attention_bias": spec.attention_bias,
        "mlp_bias": spec.mlp_bias,
    }
    if e := spec.experts:
        config |= {
            "num_experts": e.count,
            "num_experts_per_tok": e.active,
            "moe_intermediate_size": e.width,
            "shared_expert_intermediate_size": spec.mlp_width,
            "norm_topk_prob": e.renormalised,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
        }
    if d := spec.delta:
        config |= {
            "full_attention_interval": spec.recurrent_layers.index(False) + 1,
            "linear_num_key_heads": d.key_heads,
            "linear_num_value_heads": d.value_heads,
            "linear_key_head_dim": d.key_dim,
            "linear_value_head_dim": d.value_dim,
            "linear_conv_kernel_dim": d.kernel,
        }
    if spec.architecture == "qwen3_5":
        model = qwen3_5.TextModel(
            qwen3_5.TextModelArgs.from_dict({"full_attention_interval": 1} | config)
        )
        if spec.mtp:
            model.mtp = _Head(model.args)
        return model
    family = llama if spec.architecture == "llama" else qwen3_moe if spec.experts else qwen3
    model = family.Model(family.ModelArgs.from_dict(config))
    for layer in model.model.layers if not spec.output_bias else ():
        layer.self_attn.o_proj.pop("bias", None)
    return model
