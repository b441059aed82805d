"""Reads a weight from safetensors files, as the parts that an MLX module holds."""

from typing import Any

import mlx.core as mx

from twinkv_common.errors import StartupError
from twinkv_common.model.formats import AFFINE, FP8_ROWS, NVFP4
from twinkv_common.model.quantization import Packing
from twinkv_common.model.spec import ModelSpec
from twinkv_common.model.stored_tensors import Source, StoredTensors
from twinkv_common.model.stored_weights import (
    check_indices,
    fp8_scales,
    outer_scale,
    stored_packing,
)
from twinkv_common.model.tensors import Weight

# Of one weight, under the names that its module gives them. Until they are sharded, all have the
# matrix's axes, so an `output_scale`, which multiplies the product, is repeated for each group.
Parts = dict[str, mx.array]

_REINTERPRETED = {"U32": mx.uint32, "U8": mx.uint8}
_E8M0_ONE = 127


class WeightFiles:
    """MLX reads a tensor only when it is computed. One that is taken is forgotten, to free it."""

    def __init__(self, spec: ModelSpec, stored: StoredTensors) -> None:
        self._spec = spec
        self._stored = stored
        paths = {entry.path for entry in stored.entries.values()}
        self._arrays: dict[Any, Any] = {
            path: mx.load(str(path), format="safetensors") for path in paths
        }
        self._last_fused: dict[str, tuple[Parts, Packing | None]] = {}

    def take(self, source: Source, weight: Weight) -> tuple[Parts, Packing | None]:
        """The members of a fused weight must be taken one after another."""
        found = self._last_fused.get(source.name)
        self._last_fused.clear()
        parts, packing = found or self._read(source, weight)
        if source.outputs is None:
            return parts, packing
        self._last_fused[source.name] = parts, packing
        outputs = mx.array(source.outputs)
        return {key: mx.take(part, outputs, source.axis) for key, part in parts.items()}, packing

    def _read(self, source: Source, weight: Weight) -> tuple[Parts, Packing | None]:
        if weight.role == "convolution":
            # MLX wants `[channels, kernel, 1]`, and Hugging Face stores `[channels, 1, kernel]`.
            channels, _, kernel = weight.shape
            tensor = self._take_tensor(source.name)
            tensor = tensor.reshape(len(tensor), -1, 1)
            self._stored.check_shape(source.name, tensor.shape, (channels, kernel, 1))
            return {"weight": tensor}, None
        if weight.role == "matrix":
            packing = stored_packing(self._spec, self._stored, source)
            if packing and packing.format.mlx_mode:
                return self._read_mlx_format(source, packing), packing
            if packing:
                return self._read_fp8(source, packing), packing.in_mlx
        tensor = self._take_checked(source.name, source.shape)
        if weight.role == "indices":
            check_indices(self._spec, source.name, int(tensor.min()), int(tensor.max()))
        return {"weight": tensor}, None

    def _read_mlx_format(self, source: Source, packing: Packing) -> Parts:
        module = source.module
        scales = self._take_tensor(f"{module}.scales")
        parts = {"weight": self._take_tensor(source.name), "scales": scales}
        if packing.format == AFFINE:
            parts["biases"] = self._take_checked(f"{module}.biases", scales.shape)
        outer = outer_scale(self._stored, source) if packing.format == NVFP4 else None
        if outer:
            factors = self._take_tensor(outer.name).astype(mx.float32) / outer.divisor
            by_matrix = factors.reshape(*source.shape[:-2], 1, 1)
            parts["output_scale"] = mx.broadcast_to(by_matrix, scales.shape)
        return parts

    def _read_fp8(self, source: Source, packing: Packing) -> Parts:
        """As mxfp8, whose values are the same bytes."""
        found = fp8_scales(self._stored, source, packing)
        *_, outputs, inputs = source.shape
        group = packing.in_mlx.group
        if inputs % group:
            raise StartupError(
                f"MLX cannot hold {source.name} in FP8 with rows of {inputs} weights:"
                " use --backend jax, or the bfloat16 original"
            )
        parts = {"weight": self._take_tensor(source.name).view(mx.uint32)}
        stored = self._take_tensor(found.name).reshape(found.grid)
        if packing.format != FP8_ROWS:
            stored = _exponents(stored, self._stored[found.name].name)
        by_row = mx.repeat(stored, found.rows, axis=-2)[..., :outputs, :]
        if packing.format != FP8_ROWS:
            by_group = mx.repeat(by_row, packing.group // group, axis=-1)
            return parts | {"scales": by_group[..., : inputs // group]}
        ones = mx.full((*source.shape[:-1], inputs // group), _E8M0_ONE, mx.uint8)
        return parts | {
            "scales": ones,
            "output_scale": mx.broadcast_to(_floats(by_row), ones.shape),
        }

    def _take_checked(self, name: str, shape: tuple[int, ...]) -> mx.array:
        tensor = self._take_tensor(name)
        self._stored.check_shape(name, tensor.shape, shape)
        return tensor

    def _take_tensor(self, name: str) -> mx.array:
        stored = self._stored[name]
        pieces = [self._arrays[piece.path].pop(piece.name) for piece in stored.pieces]
        tensor: mx.array = pieces[0] if len(pieces) == 1 else mx.stack(pieces)
        if stored.dtype != stored.pieces[0].dtype:
            tensor = tensor.view(_REINTERPRETED[stored.dtype])
        tensor = tensor.reshape(stored.shape)
        return tensor.swapaxes(-1, -2) if stored.transposed else tensor


def _floats(scales: mx.array) -> mx.array:
    """MLX reads an E8M0 as its byte, which is a float32's exponent."""
    if scales.dtype == mx.uint8:
        return (scales.astype(mx.uint32) << 23).view(mx.float32)
    return scales.astype(mx.float32)


def _exponents(scales: mx.array, name: str) -> mx.array:
    floats = _floats(scales)
    exponents = (floats.view(mx.uint32) >> 23).astype(mx.uint8)
    if not mx.array_equal(_floats(exponents), floats):
        raise StartupError(
            f"{name} is not in powers of two, as config.json's scale_fmt says: use --backend jax"
        )
    return exponents
