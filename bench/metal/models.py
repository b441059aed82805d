"""The published models, whole for sizing and narrowed for running, and the Macs that hold them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.core as mx

from tests.support.configs import CONFIG_27B, CONFIG_35B
from twinkv_common.engine import Engine
from twinkv_common.model.families import read_config
from twinkv_common.model.packed_kv import with_packed_kv
from twinkv_common.model.sizing import Device, Limits
from twinkv_common.model.spec import ModelSpec
from twinkv_mlx.engine import MlxEngine
from twinkv_mlx.support import SUPPORT
from twinkv_mlx.workspace import metal_workspace
from twinkv_server.runtime.backends import Backend
from twinkv_server.runtime.capacity import choose_limits
from twinkv_server.settings import Settings

Config = Mapping[str, Any]

MODELS: dict[str, Config] = {"27B": CONFIG_27B, "35B-A3B": CONFIG_35B}
USUAL_CHIP = "Apple M4 Pro"
BITS = 4
GROUP = 64

_NARROW = {
    "vocab_size": 128,
    "hidden_size": GROUP,
    "intermediate_size": GROUP,
    "moe_intermediate_size": GROUP,
    "shared_expert_intermediate_size": GROUP,
    "num_experts": 16,
    "head_dim": 64,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_NARROW_KV_HEADS = 2
_NARROW_KEY_HEADS = 4


def narrowed(config: Config, layers: int | None = None) -> Config:
    """The same layers, ratios of heads and number of active experts, which fix a step's graph."""
    text = dict(config["text_config"])
    gqa_factor = text["num_attention_heads"] // text["num_key_value_heads"]
    values_per_key = text["linear_num_value_heads"] // text["linear_num_key_heads"]
    text |= {name: size for name, size in _NARROW.items() if name in text}
    text |= {
        "num_hidden_layers": layers or text["num_hidden_layers"],
        "num_key_value_heads": _NARROW_KV_HEADS,
        "num_attention_heads": _NARROW_KV_HEADS * gqa_factor,
        "linear_num_key_heads": _NARROW_KEY_HEADS,
        "linear_num_value_heads": _NARROW_KEY_HEADS * values_per_key,
    }
    return {**config, "text_config": text}


def model_spec(
    config: Config, *, bits: int = BITS, head: bool = False, packed_kv: bool = False
) -> ModelSpec:
    spec = replace(read_config(config).quantized(bits), mtp=head)
    return with_packed_kv(spec) if packed_kv else spec


def working_set(memory_gb: int) -> int:
    """The least that macOS is reported to let Metal use."""
    if memory_gb <= 32:
        return (memory_gb << 30) * 2 // 3
    return (memory_gb << 30) * 3 // 4


def mac_limits(
    spec: ModelSpec, settings: Settings, memory_gb: int = 64, chip: str = USUAL_CHIP
) -> Limits:
    """What the server would choose on a Mac where no other program takes of the working set."""
    backend = Backend(
        name="mlx",
        device=Device("metal", chip, working_set(memory_gb), asynchronous=True),
        load=MlxEngine,
        support=SUPPORT,
        estimate_workspace=metal_workspace,
    )
    return choose_limits(settings, backend, spec)


def random_engine(spec: ModelSpec, limits: Limits) -> Engine:
    """Its logits are all zero. So the model samples token 0, and its head always drafts that."""
    mx.random.seed(0)
    weights = {name: 0.02 * mx.random.normal(each.shape) for name, each in spec.weights.items()}
    for name, weight in spec.weights.items():
        if weight.role == "indices":
            weights[name] = mx.zeros(weight.shape, mx.int32)
    weights["embed_tokens.weight" if spec.tied else "lm_head.weight"] *= 0
    with TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        mx.save_safetensors(str(path), weights)
        return MlxEngine([path], spec, limits)
