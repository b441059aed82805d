"""MLX's affine quantisation, which both engines read: `weight = scale * integer + bias`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import StartupError

_PREFIX = re.compile(r"^(model\.language_model\.|language_model\.(model\.)?|model\.)")
_ADVICE = "use an MLX 4- or 8-bit conversion, or the bfloat16 original with --quantize 8 or 4"


def plain_name(stored: str) -> str:
    """A tensor's name, less the prefix that each kind of checkpoint gives the text model."""
    return _PREFIX.sub("", stored)


class Packing(NamedTuple):
    bits: int
    group: int = 64  # weights of a row that share a scale and a bias

    @staticmethod
    def of(name: str, inputs: int, words: int, groups: int) -> "Packing":
        """From the shapes of a stored matrix, since a checkpoint may mix several."""
        packing = Packing(32 * words // inputs, inputs // groups)
        if packing.bits not in (4, 8) or (packing.bits * inputs, inputs % groups) != (
            32 * words,
            0,
        ):
            raise StartupError(f"{name} is not a 4- or 8-bit matrix of {inputs} inputs: {_ADVICE}")
        return packing


@dataclass(frozen=True)
class Quantization:
    usual: Packing
    stored: bool = False  # else the weights are packed as they load
    exceptions: frozenset[tuple[str, Packing | None]] = frozenset()

    @staticmethod
    def from_config(config: Mapping[str, Any]) -> "Quantization | None":
        given = config.get("quantization") or config.get("quantization_config")
        if not given:
            return None
        if not isinstance(given, Mapping):
            raise ValueError(f"quantization is {given!r}")
        if (method := given.get("quant_method")) or "bits" not in given:
            kind = str(method).upper() if method else "this kind of"
            raise StartupError(f"{kind} quantisation is not supported: {_ADVICE}")
        exceptions = {
            (f"{plain_name(name)}.weight", _read(own) if own else None)
            for name, own in given.items()
            if own is False or isinstance(own, Mapping)
        }
        return Quantization(_read(given), True, frozenset(exceptions))

    def packings(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Packing]:
        """The tensors that are packed. As in mlx-lm, a row must hold whole groups."""
        exceptions = dict(self.exceptions)
        return {
            name: packing
            for name, shape in shapes.items()
            if (packing := exceptions.get(name, self.usual))
            and len(shape) > 1
            and shape[-1] % packing.group == 0
            and not name.startswith("mtp.")
        }


def _read(settings: Mapping[str, Any]) -> Packing:
    mode, bits = settings.get("mode", "affine"), settings["bits"]
    if mode != "affine" or bits not in (4, 8):
        kind = f"{bits!r}-bit" if mode == "affine" else str(mode).upper()
        raise StartupError(f"{kind} quantisation is not supported: {_ADVICE}")
    if (group := settings.get("group_size", 64)) not in (32, 64, 128):
        raise StartupError(f"quantisation in groups of {group!r} is not supported: {_ADVICE}")
    return Packing(int(bits), int(group))
