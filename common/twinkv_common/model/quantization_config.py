"""Reads the quantisation settings of a `config.json`, as each library writes them."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..errors import StartupError
from . import formats
from .formats import FP8_BLOCK, WHOLE_ROW, Format
from .layout import plain_name
from .quantization import Packing, Quantization

Settings = Mapping[str, Any]

_ADVICE = (
    "use the bfloat16 original with --quantize 8 or 4, or a conversion by mlx-lm (1 to 8 bits,"
    " mxfp4, nvfp4 or mxfp8); --backend jax also loads FP8, AWQ, GPTQ and compressed-tensors"
)
_MLX_MODES = {row.mlx_mode: row for row in formats.MLX_FORMATS}
_MXFP4 = Packing(4, formats.MXFP4.groups[0], formats.MXFP4)
_ALL_BUT_EXPERTS = r"^(?!.*\.experts\.)"
_EVERY_MODULE = "^"


class FormatError(StartupError):
    """The weights are packed in a way that the table of formats does not have."""

    def __init__(self, what: str) -> None:
        self.refusal = f"{what} is not supported"
        super().__init__(f"{self.refusal}: {_ADVICE}")


def read_quantization(config: Settings) -> Quantization | None:
    settings = config.get("quantization") or config.get("quantization_config")
    if not settings:
        return None
    if not isinstance(settings, Mapping):
        raise ValueError(f"quantization is {settings!r}")
    method = str(settings.get("quant_method") or "").lower()
    if method == "modelopt" or (not method and "quant_algo" in settings):
        return _read_modelopt(settings)
    if not method:
        return _read_mlx(settings)
    if method == "mxfp4":  # gpt-oss's
        return Quantization(_MXFP4, stored=True, skipped=(_ALL_BUT_EXPERTS,))
    if method not in _READERS:
        raise FormatError(f"{method.upper()} quantisation")
    # These are GPTQModel's. Each needs more in the forward pass than the packed matrices.
    for option in ("rotation", "adapter"):
        if settings.get(option):
            raise FormatError(f"{method.upper()} quantisation with the option {option!r}")
    return Quantization(
        _READERS[method](settings),
        stored=True,
        skipped=_skipped(settings),
        experts=_read_expert_dtype(config) if method == "fp8" else None,
    )


def _read_expert_dtype(config: Settings) -> Packing | None:
    """DeepSeek V4's config calls its weights FP8, and says beside that what the experts are."""
    kind = config.get("expert_dtype") or "fp8"
    if kind not in ("fp4", "fp8"):
        raise FormatError(f"the expert_dtype {kind!r}")
    return _MXFP4 if kind == "fp4" else None


def _read_mlx(settings: Settings) -> Quantization:
    """Beside the usual packing, each module may have its own, or false if it is not packed."""
    if "bits" not in settings:
        raise FormatError("this kind of quantisation")
    usual = _read_mlx_packing(settings)
    exceptions: dict[str, Packing | None] = {}
    for module, own in settings.items():
        if own is False or isinstance(own, Mapping):
            exceptions[f"{plain_name(module)}.weight"] = _read_mlx_packing(own) if own else None
    return Quantization(usual, stored=True, exceptions=frozenset(exceptions.items()))


def _read_mlx_packing(settings: Settings) -> Packing:
    """What a module leaves out or null is its mode's default, and not the model's usual value."""
    mode = settings.get("mode") or "affine"
    if mode not in _MLX_MODES:
        raise FormatError(f"{str(mode).upper()} quantisation")
    found = _MLX_MODES[mode]
    bits, group = (4, 64) if found == formats.AFFINE else (found.bits[0], found.groups[0])
    return _packing(found, settings.get("bits") or bits, settings.get("group_size") or group)


def _read_fp8(settings: Settings) -> Packing:
    kind = settings.get("fmt", "e4m3")
    if kind != "e4m3":
        raise FormatError(f"FP8 quantisation in {kind}")
    if "weight_scale_semantics" in settings:  # its `weight_scale_inv` divides the values
        raise FormatError("FP8 quantisation by GPTQModel")
    packing = _fp8_packing(settings.get("weight_block_size"))
    if packing.format == formats.FP8 and settings.get("scale_fmt") == "ue8m0":
        return replace(packing, format=formats.FP8_POWERS)
    return packing


def _fp8_packing(block: list[int] | None) -> Packing:
    if not block:  # one scale for each output, or one for them all
        return Packing(8, WHOLE_ROW, formats.FP8_ROWS)
    if block != [FP8_BLOCK, FP8_BLOCK]:
        raise FormatError(f"FP8 quantisation in blocks of {block!r}")
    return Packing(8, FP8_BLOCK, formats.FP8)


def _read_awq(settings: Settings) -> Packing:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if layout != "gemm":
        raise FormatError(f"AWQ quantisation in the {layout} layout")
    if settings.get("backend") == "llm-awq":
        raise FormatError("AWQ quantisation in the llm-awq layout")
    return _packing(formats.AWQ, settings.get("bits", 4), settings.get("group_size", 128))


def _read_gptq(settings: Settings) -> Packing:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if settings.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise FormatError(f"GPTQ quantisation in the {layout} layout")
    if settings.get("pack_dtype", "int32") != "int32":
        raise FormatError(f"GPTQ quantisation in words of {settings['pack_dtype']}")
    group = settings.get("group_size", 128)
    # Act-order scatters a group's inputs over the row, unless the groups were fixed beforehand.
    if settings.get("desc_act") and not settings.get("static_groups") and group != WHOLE_ROW:
        raise FormatError("GPTQ quantisation with act-order (desc_act)")
    packing = _packing(
        formats.GPTQ if layout == "gptq" else formats.GPTQ_V2, settings["bits"], group
    )
    for pattern, own in (settings.get("dynamic") or {}).items():
        if pattern.startswith("-:"):
            continue
        if own.get("bits", packing.bits) != packing.bits or own.get("group_size", group) != group:
            raise FormatError("GPTQ quantisation that mixes widths or groups (dynamic)")
    return packing


def _read_compressed_tensors(settings: Settings) -> Packing:
    if settings.get("transform_config"):
        raise FormatError("compressed-tensors quantisation with transforms")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise FormatError("compressed-tensors with sparse storage")
    packings = {
        _read_scheme(scheme["weights"], scheme.get("format") or settings.get("format"))
        for scheme in (settings.get("config_groups") or {}).values()
        if scheme.get("weights")
    }
    if not packings:
        raise FormatError("compressed-tensors without quantised weights")
    if len(packings) > 1:
        raise FormatError("compressed-tensors quantisation that mixes schemes")
    return packings.pop()


def _read_scheme(weights: Settings, layout: str | None) -> Packing:
    bits = weights.get("num_bits", 8)
    group = weights.get("group_size") or WHOLE_ROW
    if weights.get("type") == "float":
        if bits == 4:
            raise FormatError(f"{'NVFP4' if group == 16 else 'MXFP4'} quantisation")
        if group == 32:
            raise FormatError("MXFP8 quantisation")
        if layout in ("float-quantized", "naive-quantized") and group == WHOLE_ROW:
            return _fp8_packing(weights.get("block_structure"))
        raise FormatError(f"FP8 quantisation as {layout} with {weights.get('strategy')} scales")
    if weights.get("type", "int") != "int":
        raise FormatError(f"compressed-tensors quantisation to a {weights['type']}")
    if layout != "pack-quantized":
        raise FormatError(f"INT{bits} quantisation as {layout}")
    if weights.get("strategy") not in (None, "group", "channel"):
        raise FormatError(f"INT{bits} quantisation with {weights['strategy']} scales")
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise FormatError("compressed-tensors quantisation with act-order (actorder: group)")
    packing = _packing(formats.COMPRESSED_TENSORS, bits, group)
    return replace(packing, asymmetric=not weights.get("symmetric", True))


_READERS: dict[str, Callable[[Settings], Packing]] = {  # by `quant_method`
    "fp8": _read_fp8,
    "awq": _read_awq,
    "gptq": _read_gptq,
    "compressed-tensors": _read_compressed_tensors,
}


def _read_modelopt(settings: Settings) -> Quantization:
    """Only the weights are packed here, so the scales of activations and of KV go unused."""
    if settings.get("quant_algo") == "MIXED_PRECISION":
        return _read_modelopt_mix(settings["quantized_layers"])
    skipped = (r"\.embed_tokens$", *_skipped(settings))
    return Quantization(_modelopt_packing(settings), stored=True, skipped=skipped)


def _read_modelopt_mix(modules: Mapping[str, Settings]) -> Quantization:
    """Each packed module is listed. FP8 is the usual packing, as NVFP4 shows in the tensors."""
    listed = {f"{plain_name(name)}.weight": _modelopt_packing(own) for name, own in modules.items()}
    experts = next((packing for name, packing in listed.items() if ".experts." in name), None)
    return Quantization(
        _fp8_packing(block=None),
        stored=True,
        exceptions=frozenset(item for item in listed.items() if ".experts." not in item[0]),
        skipped=(_ALL_BUT_EXPERTS if experts else _EVERY_MODULE,),
        experts=experts,
    )


def _modelopt_packing(settings: Settings) -> Packing:
    algorithm = settings.get("quant_algo", "this")
    if algorithm == "FP8":
        return _fp8_packing(block=None)
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        return _packing(formats.NVFP4, 4, settings.get("group_size") or formats.NVFP4.groups[0])
    raise FormatError(f"{algorithm} quantisation by ModelOpt")


def _packing(found: Format, bits: Any, group: Any) -> Packing:
    name = "" if found == formats.AFFINE else f"{found.name} "
    if bits not in found.bits:
        raise FormatError(f"{bits!r}-bit {name}quantisation")
    if group not in found.groups:
        raise FormatError(f"{name}quantisation in groups of {group!r}")
    return Packing(int(bits), int(group), found)


def _skipped(settings: Settings) -> tuple[str, ...]:
    """The modules that the config says are not packed. The weight files have the last word."""
    modules: list[str] = []
    for key in ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"):
        modules += settings.get(key) or []
    patterns = [entry.removeprefix("re:") for entry in modules if entry.startswith("re:")]
    patterns += [entry[2:] for entry in settings.get("dynamic") or {} if entry.startswith("-:")]
    patterns += _any_of(entry for entry in modules if not entry.startswith("re:"))
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression") from error
    return tuple(patterns)


def _any_of(modules: Iterable[str]) -> list[str]:
    """A pattern for these modules and all under them, if there are any. `*` is any text."""
    names = [re.escape(plain_name(module).strip(".")) for module in modules]
    names = [name.replace(r"\*", ".*") for name in names]
    if not names:
        return []
    return [rf"\.({'|'.join(names)})(\.|$)"]
