"""Which of a model's matrices are packed, and how."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from .formats import (
    AFFINE,
    FP8,
    FP8_AS_MXFP8,
    FP8_ROWS,
    MXFP4,
    MXFP8,
    SMALLEST_GROUP,
    WHOLE_ROW,
    Format,
)
from .layout import Layout, matches
from .tensors import Weight

# The quantisers for GPUs leave these alone, whether or not a config says so.
_SELDOM_PACKED = re.compile(
    r"embed_tokens\w*|lm_head|.*\.(gate|router|router\.proj|shared_expert_gate|in_proj_[ab])"
)
_STACK = ".switch_mlp."


@dataclass(frozen=True)
class Packing:
    """How one matrix is packed."""

    bits: int
    group: int = 64  # weights of a row that share a scale, or WHOLE_ROW
    format: Format = AFFINE
    asymmetric: bool = False  # of compressed-tensors, which stores zero points only then

    @property
    def name(self) -> str:
        """For the log and the disk cache's key, so a change to it orphans saved states."""
        if self.format == AFFINE:
            return f"{self.bits}-bit"
        if self.format in (FP8, *FP8_AS_MXFP8):
            return FP8.name
        return self.format.mlx_mode or f"{self.bits}-bit {self.format.name}"

    @property
    def widened(self) -> "Packing":
        """The same weights, for kernels that read only 4- and 8-bit integers, MXFP4 and FP8."""
        if self.format == AFFINE:
            return replace(self, bits=4 if self.bits <= 4 else 8)
        if self.format == MXFP4:
            return self
        if self.format.mlx_mode or self.format in FP8_AS_MXFP8:
            return Packing(8, self.group, FP8)
        return self

    @property
    def in_mlx(self) -> "Packing":
        """The same weights exactly, as MLX holds them, if it reads this format."""
        if self.format in FP8_AS_MXFP8:
            return Packing(8, MXFP8.groups[0], MXFP8)
        return self

    def group_size(self, inputs: int) -> int:
        """The size of a group as an engine holds it, in rows of this length.

        A row of a GPU format, or a rank's part of one, may end inside a stored group. It is then
        held in smaller groups, which repeat the stored scales.
        """
        if self.group == WHOLE_ROW:
            return inputs
        if self.format.mlx_mode or self.group < SMALLEST_GROUP:
            return self.group
        return max(math.gcd(inputs, self.group), SMALLEST_GROUP)

    def fits(self, inputs: int) -> bool:
        """As in mlx-lm, a row must hold whole groups. It must also fill whole words."""
        return inputs % self.group_size(inputs) == 0 and inputs * self.bits % 32 == 0

    def bytes_per_weight(self, itemsize: int, inputs: int) -> float:
        if self.format in FP8_AS_MXFP8:
            row_scale = 4 if self.format == FP8_ROWS else 0
            return self.in_mlx.bytes_per_weight(itemsize, inputs) + row_scale / inputs
        value_bytes = self.format.value_bytes or itemsize
        return self.bits / 8 + self.format.values_per_group * value_bytes / self.group_size(inputs)


@dataclass(frozen=True)
class Quantization:
    """A model's usual packing, and the matrices that have another or none."""

    usual: Packing
    stored: bool = False  # else the weights are packed as they load
    exceptions: frozenset[tuple[str, Packing | None]] = frozenset()
    skipped: tuple[str, ...] = ()  # patterns, each found in the names of modules left unpacked
    experts: Packing | None = None  # that of the stacks of experts, if it is not the usual one

    def packings(self, weights: Mapping[str, Weight], layout: Layout) -> dict[str, Packing]:
        """The weights that are packed."""
        exceptions = {layout.declared_name(name): packing for name, packing in self.exceptions}
        packings = {}
        for name, weight in weights.items():
            own = [exceptions[holder] for holder in layout.holders(name) if holder in exceptions]
            if own and weight.role == "matrix":
                packing = own[0]
            elif not self._may_pack(name, weight, layout):
                packing = None
            elif self.experts and _STACK in name:
                packing = self.experts
            else:
                packing = self.usual
            if packing and packing.fits(weight.shape[-1]):
                packings[name] = packing
        return packings

    def _may_pack(self, name: str, weight: Weight, layout: Layout) -> bool:
        packable = weight.packable
        if name.startswith("mtp.") and self.stored and layout.packed_head:
            packable = weight.role == "matrix" and not weight.float32
        return packable and not any(self._skips(each, layout) for each in layout.holders(name))

    def _skips(self, name: str, layout: Layout) -> bool:
        if not self.stored:
            return matches(name, layout.unpacked)
        if self.usual.format.mlx_mode and not self.skipped:  # MLX's tools pack all that they can
            return False
        module = name.removesuffix(".weight")
        if _SELDOM_PACKED.fullmatch(module) or matches(name, layout.unpacked):
            return True
        module = module.replace(_STACK, ".experts.0.")
        published = (f"model.{module}", f"model.language_model.{module}")
        return any(matches(each, self.skipped) for each in published)
