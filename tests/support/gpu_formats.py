"""Random checkpoints in the formats made for GPUs, and the weights that each format's spec gives.

`fixtures/golden/make_packed.py` checks these against each format's own library, so this needs no
engine. The numbers come from `RandomState`, whose stream is the same in every NumPy.
"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from twinkv_common.model.families import read_config

_SMALL = {
    "vocab_size": 64,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
MODELS = {
    # A row of `down_proj` ends inside a group of 128, and the keys fill half a block.
    "dense": _SMALL | {"model_type": "qwen2", "intermediate_size": 320, "rope_theta": 500.0},
    "experts": _SMALL
    | {
        "model_type": "qwen3_5_moe_text",
        "full_attention_interval": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_conv_kernel_dim": 4,
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1],
        },
    },
}
USUALLY_PLAIN = r"embed_tokens|lm_head|\.gate$|shared_expert_gate|in_proj_[ab]|mtp\.fc"


def _words(levels, bits, order=None):
    """Packs the last axis, with the first level of each word in its lowest bits."""
    per_word = 32 // bits
    padded = np.pad(levels, [(0, 0), (0, -levels.shape[1] % per_word)]).astype(np.uint32)
    words = np.zeros((len(padded), padded.shape[1] // per_word), np.uint32)
    for position, source in enumerate(order or range(per_word)):
        words |= padded[:, source::per_word] << np.uint32(bits * position)
    return words.view(np.int32)


def _integers(random, outputs, inputs, *, bits, group, symmetric=False, scale_type=np.float16):
    """Unsigned levels, each group's scale and zero point, each input's group, and the weights."""
    group_of = np.arange(inputs) // (inputs if group == -1 else group)
    per_group = (outputs, group_of[-1] + 1)
    levels = random.randint(0, 2**bits, (outputs, inputs))
    scales = (random.uniform(1, 3, per_group) / 2**bits / math.sqrt(inputs)).astype(scale_type)
    zeros = random.randint(0, 2**bits, per_group)
    if symmetric:
        zeros[:] = 2 ** (bits - 1)
    weights = (levels - zeros[:, group_of]) * scales[:, group_of].astype(np.float32)
    return levels, scales, zeros, group_of, weights.astype(np.float32)


def _awq(random, outputs, inputs, *, group):
    levels, scales, zeros, _, weights = _integers(random, outputs, inputs, bits=4, group=group)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    parts = {"qweight": _words(levels.T, 4, order), "qzeros": _words(zeros.T, 4, order)}
    return parts | {"scales": scales.T}, weights


def _gptq(random, outputs, inputs, *, bits, group, version):
    levels, scales, zeros, group_of, weights = _integers(
        random, outputs, inputs, bits=bits, group=group
    )
    qzeros = _words(zeros.T, bits)
    if version == 1:
        qzeros -= {4: 0x11111111, 8: 0x01010101}[bits]
    parts = {"qweight": _words(levels, bits).T, "qzeros": qzeros, "scales": scales.T}
    return parts | {"g_idx": group_of.astype(np.int32)}, weights


def _pack_quantized(random, outputs, inputs, *, bits, group, symmetric):
    levels, scales, zeros, _, weights = _integers(
        random,
        outputs,
        inputs,
        bits=bits,
        group=group,
        symmetric=symmetric,
        scale_type=ml_dtypes.bfloat16,
    )
    parts = {"weight_packed": _words(levels, bits), "weight_scale": scales}
    if not symmetric:
        parts["weight_zero_point"] = _words(zeros.T, bits).T
    return parts | {"weight_shape": np.array([outputs, inputs])}, weights


def _fp8(random, outputs, inputs, *, strategy, scale_name, scale_type):
    rows, columns = {"block": (128, 128), "channel": (1, inputs), "tensor": (outputs, inputs)}[
        strategy
    ]
    values = (64 * random.standard_normal((outputs, inputs))).astype(ml_dtypes.float8_e4m3fn)
    grid = (math.ceil(outputs / rows), math.ceil(inputs / columns))
    scales = (random.uniform(0.5, 1.5, grid) / 64 / math.sqrt(inputs)).astype(scale_type)
    each = np.kron(scales.astype(np.float32), np.ones((rows, columns), np.float32))
    weights = values.astype(np.float32) * each[:outputs, :inputs]
    if strategy == "tensor":
        scales = scales.reshape(())
    return {"weight": values, scale_name: scales}, weights


class Layout(NamedTuple):
    settings: dict  # the `quantization_config`
    make: Callable  # from a `RandomState`, outputs and inputs, to the tensors and their weights


def _finegrained_fp8(strategy, scale_name, scale_type):
    block = [128, 128] if strategy == "block" else None
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    make = partial(_fp8, strategy=strategy, scale_name=scale_name, scale_type=scale_type)
    return Layout(settings, make)


def compressed_tensors(layout, **weights):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


def _compressed_fp8(strategy, **options):
    settings = compressed_tensors(
        "float-quantized", type="float", num_bits=8, strategy=strategy, **options
    )
    make = partial(_fp8, strategy=strategy, scale_name="weight_scale")
    return Layout(settings, partial(make, scale_type=ml_dtypes.bfloat16))


def _compressed_int(bits, group, symmetric):
    grouping = {"strategy": "channel"}
    if group != -1:
        grouping = {"strategy": "group", "group_size": group}
    settings = compressed_tensors(
        "pack-quantized", type="int", num_bits=bits, symmetric=symmetric, **grouping
    )
    return Layout(settings, partial(_pack_quantized, bits=bits, group=group, symmetric=symmetric))


def _gptq_layout(bits, group, version):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": False}
    settings |= {"sym": False, "checkpoint_format": {1: "gptq", 2: "gptq_v2"}[version]}
    return Layout(settings, partial(_gptq, bits=bits, group=group, version=version))


LAYOUTS = {
    "fp8-block": _finegrained_fp8("block", "weight_scale_inv", ml_dtypes.bfloat16),
    "fp8-tensor": _finegrained_fp8("tensor", "weight_scale", np.float32),
    "compressed-fp8-channel": _compressed_fp8("channel"),
    "compressed-fp8-block": _compressed_fp8("block", block_structure=[128, 128]),
    "compressed-int4": _compressed_int(4, 32, symmetric=True),
    "compressed-int4-asymmetric": _compressed_int(4, 64, symmetric=False),
    "compressed-int8-channel": _compressed_int(8, -1, symmetric=False),
    "awq": Layout(
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True},
        partial(_awq, group=64),
    ),
    "gptq": _gptq_layout(4, 128, version=1),
    "gptq-v2": _gptq_layout(4, 32, version=2),
    "gptq-int8-channel": _gptq_layout(8, -1, version=1),
}


class Checkpoint(NamedTuple):
    config: dict
    stored: dict  # the tensors, by their published names
    plain: dict  # those of the same model, dequantised

    def save(self, folder):
        return save_model(folder, self.config, self.stored)

    def save_plain(self, folder):
        config = {key: value for key, value in self.config.items() if key != "quantization_config"}
        return save_model(folder, config, self.plain)


def save_model(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors")
    return folder


def checkpoint(config, layout, unpacked=USUALLY_PLAIN):
    """A model with its MTP head, if it may have one, and a tensor for each expert."""
    settings, make = LAYOUTS[layout]
    random = np.random.RandomState(0)
    stored, plain = {}, {}
    for name, shape, role in _published_weights(config):
        module = name.removesuffix(".weight")
        if role == "matrix" and not re.search(unpacked, module):
            parts, plain[name] = make(random, *shape)
            stored |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
            continue
        tensor = random.standard_normal(shape)
        tensor = 0.5 + 0.2 * tensor if role == "vector" else tensor / math.sqrt(shape[-1])
        stored[name] = plain[name] = tensor.astype(np.float32)
    return Checkpoint(config | {"quantization_config": settings}, stored, plain)


def _published_weights(config):
    for name, weight in sorted(replace(read_config(config), mtp=True).weights.items()):
        published = name if name.startswith(("mtp.", "lm_head.")) else f"model.{name}"
        if ".switch_mlp." in name:
            for expert in range(weight.shape[0]):
                own = published.replace("switch_mlp", f"experts.{expert}")
                yield own, weight.shape[1:], weight.role
        else:
            yield published, weight.shape, weight.role


def with_joined_experts(tensors):
    """As transformers holds three experts: one tensor for all, with the gate and up joined."""
    joined = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in tensors:
        layer, found, part = name.partition(".experts.0.gate_proj.weight")
        if not found:
            continue
        gate, up, down = (
            np.stack([tensors[f"{layer}.experts.{n}.{which}_proj.weight{part}"] for n in range(3)])
            for which in ("gate", "up", "down")
        )
        joined[f"{layer}.experts.gate_up_proj{part}"] = np.concatenate([gate, up], 1)
        joined[f"{layer}.experts.down_proj{part}"] = down
    return joined
