"""Reads a weight from safetensors files, as the parts that an MLX module holds."""

from typing import Any

import mlx.core as mx

from twinkv_common.model.formats import AFFINE, NVFP4
from twinkv_common.model.quantization import Packing
from twinkv_common.model.spec import ModelSpec
from twinkv_common.model.stored_tensors import Source, StoredTensors
from twinkv_common.model.stored_weights import stored_packing
from twinkv_common.model.tensors import Weight

Parts = dict[str, mx.array]  # of one weight, under the names that its module gives them

_REINTERPRETED = {"U32": mx.uint32, "U8": mx.uint8}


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
        unfused = dict(parts)
        for key in parts.keys() - {"global_scale"}:
            unfused[key] = mx.take(parts[key], mx.array(source.outputs), source.axis)
        return unfused, packing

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
            if packing:
                return self._read_mlx_format(source, packing), packing
        return {"weight": self._take_checked(source.name, source.shape)}, None

    def _read_mlx_format(self, source: Source, packing: Packing) -> Parts:
        module = source.module
        scales = self._take_tensor(f"{module}.scales")
        parts = {"weight": self._take_tensor(source.name), "scales": scales}
        if packing.format == AFFINE:
            parts["biases"] = self._take_checked(f"{module}.biases", scales.shape)
        if packing.format == NVFP4 and f"{module}.global_scale" in self._stored:
            parts["global_scale"] = self._take_checked(f"{module}.global_scale", source.shape[:-2])
        return parts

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
