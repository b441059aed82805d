"""Reads the weights that a model declares, or one rank's part of them.

mlx-lm's own loader will not do. It reads every `model*.safetensors` whatever the index says, and
it adds a norm's unit offset before any cast, which rounds the sum to the stored precision.
"""

import math
from pathlib import Path
from typing import Any

import mlx.core as mx

from twinkv_common.errors import StartupError
from twinkv_common.model.formats import AFFINE
from twinkv_common.model.quantization import Packing, plain_name
from twinkv_common.model.sharding import Sharding
from twinkv_common.model.stored_weights import is_mlx_conversion, stacked_experts
from twinkv_common.model.tensors import Weight

from ..device import clear_pool
from .modules import LoadedWeight, Weights


def load_weights(files: list[Path], sharding: Sharding, rank: int, dtype: mx.Dtype) -> Weights:
    spec = sharding.spec
    stored = _StoredWeights(files)
    converted = is_mlx_conversion(spec, stored.shape)
    loaded = {}
    # The largest go first, and one at a time, so that there is memory for each one's stored form.
    for name in sorted(spec.weights, key=lambda name: -math.prod(spec.weights[name].shape)):
        weight = spec.weights[name]
        parts = [
            _cast(sharding.part(name, part, rank, mx.concatenate), weight, dtype)
            for part in stored.take(name, weight)
        ]
        if weight.needs_unit_offset(converted):
            parts = [part + 1 for part in parts]
        packing = spec.packed_at_load().get(name)
        if packing:
            [unpacked] = parts
            parts = list(mx.quantize(unpacked, packing.group, packing.bits))
        if sharding.tp_size > 1:
            # The product makes a copy. A slice alone would keep the whole tensor alive.
            parts = [part * 1 for part in parts]
        parts = [mx.contiguous(part) for part in parts]
        mx.eval(parts)
        loaded[name] = _describe(name, parts, sharding.local.weights[name].shape)
    clear_pool(may_wait=True)
    return Weights(loaded)


def _cast(part: mx.array, weight: Weight, dtype: mx.Dtype) -> mx.array:
    if _is_packed(part):
        return part
    return part.astype(mx.float32 if weight.float32 else dtype)


def _is_packed(tensor: mx.array) -> bool:
    return tensor.dtype == mx.uint32


def _describe(name: str, parts: list[mx.array], shape: tuple[int, ...]) -> LoadedWeight:
    if len(parts) == 1:
        return LoadedWeight(shape, {"weight": parts[0]}, packing=None)
    tensors = dict(zip(AFFINE.parts, parts, strict=True))
    packing = Packing.of(
        name.removesuffix(".weight"),
        inputs=shape[-1],
        words=tensors["weight"].shape[-1],
        groups=tensors["scales"].shape[-1],
    )
    return LoadedWeight(shape, tensors, packing)


class _StoredWeights:
    """The files' tensors, which MLX reads only when they are computed."""

    def __init__(self, files: list[Path]) -> None:
        self._tensors: dict[str, mx.array] = {}
        for file in files:
            found: Any = mx.load(str(file), format="safetensors")
            for name, tensor in found.items():
                self._tensors[plain_name(name)] = tensor

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._tensors:
            raise _missing(name)
        return tuple(self._tensors[name].shape)

    def take(self, name: str, weight: Weight) -> list[mx.array]:
        """The tensor, or the parts of a packed one. They are forgotten here, to free them."""
        tensor = self._take_tensor(name)
        expected = weight.shape
        parts = [tensor]
        if _is_packed(tensor):
            module = name.removesuffix(".weight")
            others = [f"{module}.{part}" for part in AFFINE.parts[1:]]
            if any(other not in self._tensors for other in others):
                raise _missing(name)
            parts += [self._tensors.pop(other) for other in others]
            # `Packing.of` checks the length of a packed row.
            fits = all(part.shape[:-1] == expected[:-1] for part in parts)
        elif weight.role == "convolution":
            # MLX wants `[channels, kernel, 1]`, and Hugging Face stores `[channels, 1, kernel]`.
            channels, _, kernel = weight.shape
            expected = (channels, kernel, 1)
            parts = [tensor.reshape(len(tensor), -1, 1)]
            fits = parts[0].shape == expected
        else:
            fits = tensor.shape == expected
        if not fits:
            raise StartupError(
                f"{name} has shape {tensor.shape}, but config.json implies {expected}:"
                " get the model again"
            )
        return parts

    def _take_tensor(self, name: str) -> mx.array:
        if name in self._tensors:
            return self._tensors.pop(name)

        def read(stored_name: str) -> mx.array:
            # The experts' gate projection is read first, and leaves a joined tensor for the up one.
            if stored_name.endswith(".gate_up_proj") and name.endswith(".gate_proj.weight"):
                return self._tensors[stored_name]
            return self._tensors.pop(stored_name)

        tensor: mx.array | None = stacked_experts(name, self._tensors, read, mx.stack)
        if tensor is None:
            raise _missing(name)
        return tensor


def _missing(name: str) -> StartupError:
    return StartupError(f"the weights lack {name}, or a part of it: get the model again")
