"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's layers and MTP head, with fused delta projections."""

from dataclasses import replace

from ..config_values import Config
from ..layout import Fused, Layout, Run
from ..spec import ModelSpec
from . import parts, qwen3_5
from .family import Family


def read(config: Config) -> ModelSpec:
    return replace(qwen3_5.read_moe(config), layout=_layout(config))


def _layout(config: Config) -> Layout:
    """The files hold the outputs key head by key head, each with the value heads that it serves."""
    key_dim = parts.size(config, "linear_key_head_dim")
    key_heads = parts.size(config, "linear_num_key_heads")
    heads = parts.size(config, "linear_num_value_heads") // key_heads
    values = heads * parts.size(config, "linear_value_head_dim")
    query = key = Run("in_proj_qkv", key_dim)
    qkvz = (query, key, Run("in_proj_qkv", values), Run("in_proj_z", values))
    ba = (Run("in_proj_b", heads), Run("in_proj_a", heads))
    return Layout(
        fused=(Fused("in_proj_qkvz", qkvz), Fused("in_proj_ba", ba)),
        unpacked=(r"\.(gate|shared_expert_gate)\.",),
    )


FAMILY = Family(
    read=read,
    options=qwen3_5.MOE.options,
    generic_options=("rope_scaling",),
    other_formats_are_generic=True,
)
