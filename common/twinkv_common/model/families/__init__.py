"""From a `config.json` to a `ModelSpec`. Each family is one file, and one row here."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from ...errors import ArchitectureError, StartupError
from ..formats import FORMATS, Format
from ..layers import Norm
from ..options import UNSET, Options, refuse_unimplemented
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
from .parts import Config


@dataclass(frozen=True)
class Family:
    """`read` raises `ArchitectureError` for an option that the layers cannot express."""

    read: Callable[[Config], ModelSpec]
    # What the models' makers advise, in the keys of generation_config.json. An architecture that
    # unrelated makers share has none.
    sampling: Mapping[str, float] = field(default_factory=dict)
    # Where it differs from `_USUAL_OPTIONS`: what it implements besides, and what else it refuses.
    options: Options = field(default_factory=dict)
    # Whether weights in a format that the engine lacks go to mlx-lm.
    other_formats_are_generic: bool = False


# The options that change what a model computes, with the values that every family implements.
_USUAL_OPTIONS: Options = {
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "use_bidirectional_attention": (False,),
    "per_layer_config": ({},),
    "hidden_act": ("silu", "swish"),
    "use_sliding_window": (False,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "llama_4_scaling": UNSET,  # vLLM's form of `llama_4_scaling_beta`
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
}

_GEMMA3 = Family(gemma3.read, gemma3.SAMPLING, gemma3.OPTIONS, other_formats_are_generic=True)
_GEMMA4 = Family(gemma4.read, gemma4.SAMPLING, gemma4.OPTIONS, other_formats_are_generic=True)
_MINISTRAL3 = Family(ministral3.read, options=ministral3.OPTIONS, other_formats_are_generic=True)

FAMILIES = {  # by `model_type`
    "llama": Family(llama.read),
    "mistral": Family(mistral.read),
    "ministral3": _MINISTRAL3,
    "mistral3": _MINISTRAL3,
    "qwen2": Family(qwen2.read, qwen2.SAMPLING),
    "qwen3": Family(qwen3.read, qwen3.SAMPLING),
    "qwen3_moe": Family(qwen3.read_moe, qwen3.SAMPLING),
    "qwen3_5": Family(qwen3_5.read, qwen3_5.SAMPLING, qwen3_5.DENSE_OPTIONS),
    "qwen3_5_text": Family(qwen3_5.read, qwen3_5.SAMPLING, qwen3_5.DENSE_OPTIONS),
    "qwen3_5_moe": Family(qwen3_5.read_moe, qwen3_5.SAMPLING, qwen3_5.OPTIONS),
    "qwen3_5_moe_text": Family(qwen3_5.read_moe, qwen3_5.SAMPLING, qwen3_5.OPTIONS),
    "qwen3_next": Family(
        qwen3_next.read, options=qwen3_next.OPTIONS, other_formats_are_generic=True
    ),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "gemma4_unified": replace(_GEMMA4, read=gemma4.read_unified),
    "gemma4_unified_text": replace(_GEMMA4, read=gemma4.read_unified),
    "gpt_oss": Family(gpt_oss.read, other_formats_are_generic=True),
    "deepseek_v4": Family(deepseek_v4.read, options=deepseek_v4.OPTIONS),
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
        text_config = {**config, **config.get("text_config", {})}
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
        quantization = read_quantization(config)
    except FormatError as error:
        if family.other_formats_are_generic:
            raise ArchitectureError(error.refusal) from error
        raise
    if family.other_formats_are_generic and quantization:
        stored = quantization.usual.format
        if stored not in formats:
            raise ArchitectureError(f"{stored.name} quantisation is not supported")
    refuse_unimplemented(config, {**_USUAL_OPTIONS, **family.options})
    spec = family.read(config)
    if not spec.token_bytes(itemsize=2):  # the cache is sized in tokens
        raise ArchitectureError("a model whose layer_types keep no KV by token is not supported")
    return replace(spec, quantization=quantization)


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
