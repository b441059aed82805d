"""The models and the formats whose steps are counted or timed."""

from dataclasses import replace

from tests.support.configs import CONFIG_27B, CONFIG_35B
from twinkv_common.model.families import read_config
from twinkv_common.model.formats import AWQ, FP8, FP8_BLOCK
from twinkv_common.model.quantization import Packing, Quantization
from twinkv_common.model.spec import ModelSpec

MODELS = {"27B": CONFIG_27B, "35B-A3B": CONFIG_35B}
FORMATS = {
    "bfloat16": None,
    "fp8": Quantization(Packing(8, FP8_BLOCK, FP8), stored=True),
    "4bit": Quantization(Packing(4, 128, AWQ), stored=True),
}


def model_spec(model: str, weights: str, layers: int | None) -> ModelSpec:
    spec = replace(read_config(MODELS[model]), quantization=FORMATS[weights])
    return replace(spec, layers=spec.layers[:layers])
