"""Finds the declared weights in safetensors files, from their headers and the family's layout.

Nothing here reads a tensor. It tells each engine's loader which bytes to read, and as what.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..errors import StartupError
from .layout import Layout, matches
from .tensors import Weight

Value = TypeVar("Value")

PLAIN_TYPES = ("BF16", "F16", "F32", "F64")  # as safetensors names them
LEVEL_PARTS = ("weight", "qweight", "weight_packed")  # each format's name for a matrix's levels
# Each library's name for the scales of 8-bit and 4-bit floats. All of them multiply the values.
SCALE_PARTS = ("weight_scale_inv", "weight_scale", "scale", "scales")

_FP4_GROUP_BYTES = {"U8": 16, "F8_E8M0": 16, "F8_E4M3": 8}  # by the type of the group's scale


class FileTensor(NamedTuple):
    """An entry of a file's header."""

    path: Path
    name: str
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    offset: int  # in the file
    nbytes: int


class StoredTensor(NamedTuple):
    """The bytes of the `pieces`, one after another, read as one tensor."""

    pieces: tuple[FileTensor, ...]  # several if each expert has its own
    dtype: str
    shape: tuple[int, ...]
    transposed: bool = False  # whether its last two axes are to be swapped once it is read

    @property
    def name(self) -> str:
        """As the files have it, for messages."""
        return self.pieces[0].name


class Source(NamedTuple):
    """The weight to read for a declared one: itself, or a fused one that has its outputs.

    A loader unfuses what it has read into its own form, so this serves every format alike.
    """

    name: str
    shape: tuple[int, ...]  # unpacked
    outputs: list[int] | None = None  # the declared weight's, if this is fused
    axis: int = -2  # of the outputs

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")


class StoredTensors:
    """A model's tensors, under declared names. Its MXFP4 and NVFP4 look as MLX stores them."""

    def __init__(self, layout: Layout, paths: Iterable[Path]) -> None:
        self._layout = layout
        self.entries = by_declared_name(layout, map(read_header, paths))
        self._fp4 = dict(_as_mlx_fp4(self.entries))

    def __contains__(self, name: str) -> bool:
        return any(each in self.entries or each in self._fp4 for each in (name, _piece(name, 0)))

    def __getitem__(self, name: str) -> StoredTensor:
        if name not in self:
            raise missing(name)
        tensor = self._single(name) or self._stacked(name)
        if len(tensor.shape) == 3 and matches(name, self._layout.grouped):
            groups, outputs, columns = tensor.shape
            return tensor._replace(shape=(groups * outputs, columns))
        if matches(tensor.name, self._layout.transposed):
            if tensor.dtype not in PLAIN_TYPES:
                raise StartupError(f"{tensor.name} is {tensor.dtype}: use the original weights")
            return tensor._replace(transposed=True)
        return tensor

    def source(self, name: str, weight: Weight) -> Source:
        if not self.holds(name):
            for fused_name, fused in self._layout.fusions(name):
                if self.holds(fused_name):
                    axis = -2 if weight.role == "matrix" else -1
                    shape = list(weight.shape)
                    outputs, shape[axis] = fused.outputs_of(name.split(".")[-2], shape[axis])
                    return Source(fused_name, tuple(shape), outputs, axis)
        return Source(name, weight.shape)

    def holds(self, name: str) -> bool:
        """Whether the files have this weight, plain or in any format."""
        return name in self or self.first_part(name.removesuffix(".weight"), LEVEL_PARTS) in self

    def first_part(self, module: str, parts: tuple[str, ...]) -> str:
        """The name of the first of these parts that the files have, or else of the first of all."""
        names = [f"{module}.{part}" for part in parts]
        return next((name for name in names if name in self), names[0])

    def dtype(self, name: str) -> str | None:
        """That of a tensor or of its first piece, or None if the files lack it."""
        tensor = self._single(name) or self._single(_piece(name, 0))
        return tensor.dtype if tensor else None

    def check_shape(self, name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if shape != expected:
            raise StartupError(
                f"{self[name].name} has shape {shape},"
                f" but config.json implies {expected}: {fix_for(name)}"
            )

    def _single(self, name: str) -> StoredTensor | None:
        if name in self._fp4:
            return self._fp4[name]
        entry = self.entries.get(name)
        return StoredTensor((entry,), entry.dtype, entry.shape) if entry else None

    def _stacked(self, name: str) -> StoredTensor:
        experts: list[StoredTensor] = []
        while expert := self._single(_piece(name, len(experts))):
            experts.append(expert)
        first = experts[0]
        if any((each.dtype, each.shape) != (first.dtype, first.shape) for each in experts):
            raise StartupError(
                f"the other experts differ from {first.name} in shape or type:"
                " use a conversion that packs them all alike"
            )
        pieces = tuple(piece for each in experts for piece in each.pieces)
        return StoredTensor(pieces, first.dtype, (len(experts), *first.shape))


def read_header(path: Path) -> dict[str, FileTensor]:
    with path.open("rb") as file:
        header: dict[str, Any] = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_offset = file.tell()
    header.pop("__metadata__", None)
    entries = {}
    for name, fields in header.items():
        start, end = fields["data_offsets"]
        entries[name] = FileTensor(
            path=path,
            name=name,
            dtype=fields["dtype"],
            shape=tuple(fields["shape"]),
            offset=data_offset + start,
            nbytes=end - start,
        )
    return entries


def by_declared_name(layout: Layout, files: Iterable[Mapping[str, Value]]) -> dict[str, Value]:
    """The tensors of all the files, under the names that the layers declare.

    The last file may be that of `--mtp-head`. Its head replaces the whole of the model's own.
    If it is a shard of the original, its other tensors replace nothing.
    """
    merged: dict[str, Value] = {}
    for file in files:
        tensors = {layout.declared_name(name): tensor for name, tensor in file.items()}
        if "fc.weight" in tensors and "pre_fc_norm_hidden.weight" in tensors:  # a head by itself
            tensors = {f"mtp.{name}": tensor for name, tensor in tensors.items()}
        if layout.head_matrix not in tensors:
            merged |= tensors
            continue
        if layout.head_matrix in merged:
            merged = {name: each for name, each in merged.items() if not name.startswith("mtp.")}
        merged = tensors | merged
    return merged


def missing(name: str) -> StartupError:
    return StartupError(f"the weights lack {name}: {fix_for(name)}")


def fix_for(name: str) -> str:
    """What to do about a tensor that is missing or has a wrong shape."""
    if name.startswith("mtp."):
        return "give this model's own head as --mtp-head, or use --speculate ngram"
    return "get the model again"


def _piece(name: str, index: int) -> str:
    module, _, part = name.rpartition(".")
    return f"{module}.{index}.{part}"


def _as_mlx_fp4(entries: Mapping[str, FileTensor]) -> Iterator[tuple[str, StoredTensor]]:
    """OpenAI, DeepSeek and NVIDIA put two E2M1s in a byte, the first in its lower half.

    Four such bytes are one of MLX's words. OpenAI gives each group's bytes an axis of their own.
    """
    for name, values in entries.items():
        if values.dtype not in ("U8", "I8") or not name.endswith(".weight"):
            continue
        module = name.removesuffix(".weight")
        for part in SCALE_PARTS:
            scales = entries.get(f"{module}.{part}")
            if not scales or not scales.shape or scales.dtype not in _FP4_GROUP_BYTES:
                continue
            *outputs, groups = scales.shape
            row_bytes = groups * _FP4_GROUP_BYTES[scales.dtype]
            leading, row = values.shape[: len(outputs)], values.shape[len(outputs) :]
            if list(leading) == outputs and math.prod(row) == row_bytes:
                yield name, StoredTensor((values,), "U32", (*outputs, row_bytes // 4))
                yield f"{module}.scales", StoredTensor((scales,), "U8", scales.shape)
