"""From a `config.json` to a `ModelSpec`. Each family is one file, and one row here."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ...errors import ArchitectureError, StartupError
from ..config_values import Config
from ..formats import FORMATS, FP8, Format
from ..layers import Norm
from ..options import OptionError, refuse_unimplemented
from ..quantization import Quantization
from ..quantization_config import FormatError, read_quantization
from ..spec import Generic, ModelSpec
from . import (
    deepseek_v4,
    gemma3,
    gemma4,
    gpt_oss,
    llama,
    ministral3,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_next,
)
from .family import USUAL_OPTIONS, Family

FAMILIES = {  # by `model_type`
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "ministral3": ministral3.FAMILY,
    "mistral3": ministral3.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.DENSE,
    "qwen3_moe": qwen3.MOE,
    "qwen3_5": qwen3_5.DENSE,
    "qwen3_5_text": qwen3_5.DENSE,
    "qwen3_5_moe": qwen3_5.MOE,
    "qwen3_5_moe_text": qwen3_5.MOE,
    "qwen3_next": qwen3_next.FAMILY,
    "gemma3": gemma3.FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "gemma4": gemma4.FAMILY,
    "gemma4_text": gemma4.FAMILY,
    "gemma4_unified": gemma4.UNIFIED,
    "gemma4_unified_text": gemma4.UNIFIED,
    "gpt_oss": gpt_oss.FAMILY,
    "deepseek_v4": deepseek_v4.FAMILY,
}

_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "n_ctx",
    "max_seq_len",
    "seq_length",
    "max_context_length",
    "max_sequence_length",
    "model_max_length",
)
_ASSUMED_CONTEXT = 2**17  # a state-space model states no limit


def read_config(config: Config, formats: Collection[Format] = FORMATS) -> ModelSpec:
    """A model that no family reads is generic, and its spec says why.

    `formats` are those that the engine reads.
    """
    try:
        text_config = {**config, **config.get("text_config", {}), "top_level": config}
        try:
            spec = _read_family(config.get("model_type"), text_config, formats)
        except ArchitectureError as error:
            spec = _generic(text_config, refusal=str(error))
        return replace(spec, stored_float16=_stated_dtype(config) == "float16")
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}: get the model again") from error
    except (TypeError, ValueError, ArithmeticError) as error:
        raise StartupError(f"config.json has a bad value ({error}): correct it") from error


def usual_sampling(config: Config) -> Mapping[str, float]:
    family = FAMILIES.get(str(config.get("model_type")))
    return family.sampling if family else {}


def _read_family(model_type: object, config: Config, formats: Collection[Format]) -> ModelSpec:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ArchitectureError(f"the architecture {model_type!r} is not supported")
    family = FAMILIES[model_type]
    try:
        refuse_unimplemented(config, {**USUAL_OPTIONS, **family.options})
        quantization = _quantization(family, config, formats)
        spec = family.read(config)
    except OptionError as error:
        if error.option in family.generic_options:
            raise ArchitectureError(str(error)) from error
        raise StartupError(f"{error}: use a model without it, or correct config.json") from error
    if not spec.token_bytes(itemsize=2):  # the cache is sized in tokens
        raise ArchitectureError("a model whose layer_types keep no KV by token is not supported")
    return replace(spec, quantization=quantization)


def _quantization(
    family: Family, config: Config, formats: Collection[Format]
) -> Quantization | None:
    try:
        quantization = read_quantization(config)
    except FormatError as error:
        if family.other_formats_are_generic:
            raise ArchitectureError(error.refusal) from error
        raise
    if family.other_formats_are_generic and quantization:
        stored = quantization.usual.format
        if stored not in formats and stored != FP8:  # mlx-lm lacks that one too
            raise ArchitectureError(f"{stored.name} quantisation is not supported")
    return quantization


def _stated_dtype(config: Config) -> object:
    """Transformers 5 renamed the key, and a multimodal config may have it at either level."""
    for level in (config, config.get("text_config", {})):
        for key in ("dtype", "torch_dtype"):
            if level.get(key):
                return level[key]
    return None


def _generic(config: Config, refusal: str) -> ModelSpec:
    stated = [config[key] for key in _CONTEXT_KEYS if config.get(key)]
    return ModelSpec(
        vocab=0,
        width=0,
        max_positions=int(stated[0]) if stated else _ASSUMED_CONTEXT,
        layers=(),
        norm=Norm(name="norm", size=0, eps=0.0),
        generic=Generic(refusal),
    )
