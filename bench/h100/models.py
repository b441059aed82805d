"""The models and the formats whose steps are counted or timed."""

from dataclasses import replace
from typing import NamedTuple

from tests.support import configs
from twinkv_common.model.config_values import Config
from twinkv_common.model.families import read_config
from twinkv_common.model.formats import AWQ, FP8, FP8_BLOCK
from twinkv_common.model.quantization import Packing, Quantization
from twinkv_common.model.spec import ModelSpec

from .target import CARDS

_PUBLISHED = "published"  # the format that the model's config states
_QUANTIZATIONS = {
    "bfloat16": None,
    "fp8": Quantization(Packing(8, FP8_BLOCK, FP8), stored=True),
    "4bit": Quantization(Packing(4, 128, AWQ), stored=True),
}
FORMATS = (*_QUANTIZATIONS, _PUBLISHED)


class Model(NamedTuple):
    config: Config
    formats: tuple[str, ...]
    cards: int = 1  # that it is served on


MODELS = {
    "27B": Model(configs.CONFIG_27B, tuple(_QUANTIZATIONS)),
    "35B-A3B": Model(configs.CONFIG_35B, tuple(_QUANTIZATIONS)),
    "gpt-oss-20b": Model(configs.CONFIG_GPT_OSS_20B, (_PUBLISHED,)),
    "Gemma-4-26B": Model(configs.CONFIG_GEMMA4_26B, ("bfloat16",)),
    "V4-Flash": Model(configs.CONFIG_DEEPSEEK_V4_FLASH, (_PUBLISHED,), cards=CARDS),
}


def model_spec(model: str, weights: str, layers: int | None) -> ModelSpec:
    """As JAX holds it, with its MTP head if the family has one."""
    spec = read_config(MODELS[model].config)
    if weights != _PUBLISHED:
        spec = replace(spec, quantization=_QUANTIZATIONS[weights])
    return replace(spec, layers=spec.layers[:layers], mtp=bool(spec.mtp_head), widened=True)
