"""Which of a model's matrices are packed, and how."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import StartupError
from .formats import AFFINE, FORMATS, Format
from .tensors import Weight

_PREFIX = re.compile(r"^(model\.language_model\.|language_model\.(model\.)?|model\.)")
_ADVICE = "use an MLX 4- or 8-bit conversion, or the bfloat16 original with --quantize 8 or 4"


class FormatError(StartupError):
    """The weights are packed in a way that the table of formats does not have."""

    def __init__(self, what: str) -> None:
        self.refusal = f"{what} is not supported"
        super().__init__(f"{self.refusal}: {_ADVICE}")


def plain_name(stored: str) -> str:
    """A tensor's name, less the prefix that each kind of weight file gives the text model."""
    return _PREFIX.sub("", stored)


@dataclass(frozen=True)
class Packing:
    """How one matrix is packed."""

    bits: int
    group: int = 64  # weights of a row that share a scale and a bias
    format: Format = AFFINE

    @staticmethod
    def of(name: str, inputs: int, words: int, groups: int) -> "Packing":
        """From the shapes of a stored affine matrix, since a conversion may mix several."""
        bits, spare_bits = divmod(32 * words, inputs)
        group, spare_inputs = divmod(inputs, groups)
        if bits not in AFFINE.bits or spare_bits or spare_inputs:
            raise StartupError(f"{name} is not a 4- or 8-bit matrix of {inputs} inputs: {_ADVICE}")
        return Packing(bits, group)

    def bytes_per_weight(self, itemsize: int) -> float:
        return self.bits / 8 + self.format.values_per_group * itemsize / self.group


@dataclass(frozen=True)
class Quantization:
    """A model's usual packing, and the matrices that have another or none."""

    usual: Packing
    stored: bool = False  # else the weights are packed as they load
    exceptions: frozenset[tuple[str, Packing | None]] = frozenset()

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> "Quantization | None":
        settings = config.get("quantization") or config.get("quantization_config")
        if not settings:
            return None
        if not isinstance(settings, Mapping):
            raise ValueError(f"quantization is {settings!r}")
        usual = _read_packing(settings)
        exceptions: dict[str, Packing | None] = {}
        for module, own in settings.items():
            if own is False or isinstance(own, Mapping):
                exceptions[f"{plain_name(module)}.weight"] = _read_packing(own) if own else None
        return Quantization(usual, stored=True, exceptions=frozenset(exceptions.items()))

    def packings(self, weights: Mapping[str, Weight]) -> dict[str, Packing]:
        """The weights that are packed. As in mlx-lm, a row must hold whole groups."""
        exceptions = dict(self.exceptions)
        packings = {}
        for name, weight in weights.items():
            packing = exceptions.get(name, self.usual)
            if packing and weight.packable and weight.shape[-1] % packing.group == 0:
                packings[name] = packing
        return packings


def _read_packing(settings: Mapping[str, Any]) -> Packing:
    found = _detect_format(settings)
    bits = settings["bits"]
    if bits not in found.bits:
        raise FormatError(f"{bits!r}-bit quantisation")
    group = settings.get("group_size", 64)
    if group not in found.groups:
        raise FormatError(f"quantisation in groups of {group!r}")
    return Packing(int(bits), int(group), found)


def _detect_format(settings: Mapping[str, Any]) -> Format:
    method = settings.get("quant_method") or None
    if not method and "bits" not in settings:
        raise FormatError("this kind of quantisation")
    mode = None if method else settings.get("mode", "affine")
    for row in FORMATS:
        if row.quant_method == method and row.mode == mode:
            return row
    raise FormatError(f"{str(method or mode).upper()} quantisation")
