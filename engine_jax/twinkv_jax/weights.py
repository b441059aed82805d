"""Safetensors to device arrays, one tensor at a time."""

import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from twinkv_common.errors import StartupError
from twinkv_common.model.quantization import Packing, plain_name
from twinkv_common.model.spec import ModelSpec
from twinkv_common.model.stored_weights import needs_unit_offset, stacked_experts

from .mesh import Mesh
from .packed import Matrix, Packed, pack

Tensors = dict[str, Any]  # a `Matrix` or a vector

_DTYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "U32": "uint32",
}
_ALIGNMENT = 64  # at which XLA takes a host array with no copy


class Weights(NamedTuple):
    embedding: Matrix
    layers: list[Tensors]  # under the checkpoint's names, less `layers.N.`
    norm: jax.Array
    head: Matrix
    mtp: Tensors  # less `mtp.` and `layers.0.`; empty unless in use

    @staticmethod
    def arrange(spec: ModelSpec, tensors: Tensors) -> "Weights":
        def under(prefix: str) -> Tensors:
            found = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
            return {k.removeprefix("layers.0."): v for k, v in found.items()}

        layers = [under(f"layers.{n}.") for n in range(len(spec.recurrent_layers))]
        embedding = tensors["embed_tokens.weight"]
        head = tensors["embed_tokens.weight" if spec.tied else "lm_head.weight"]
        return Weights(embedding, layers, tensors["norm.weight"], head, under("mtp."))


class _Checkpoint:
    def __init__(self, files: list[Path]) -> None:
        self.places: dict[str, tuple[Path, int, str, dict[str, Any]]] = {}
        for path in files:
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                self.places |= {plain_name(k): (path, file.tell(), k, v) for k, v in header.items()}

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Any:
        """With no copy, which `safe_open` would make, and no mapped pages left resident."""
        if (
            name not in self.places
            and (value := stacked_experts(name, self.places, self.read, np.stack)) is not None
        ):
            return _checked(name, value, shape)
        if name not in self.places:
            raise StartupError(f"the weights lack {name}: get the model again")
        path, data, stored, entry = self.places[name]
        if entry["dtype"] not in _DTYPES:
            raise StartupError(f"{stored} is {entry['dtype']}: use the bfloat16 original")
        start, end = entry["data_offsets"]
        buffer = np.empty(end - start + _ALIGNMENT, np.uint8)
        buffer = buffer[-buffer.ctypes.data % _ALIGNMENT :][: end - start]
        with path.open("rb") as file:
            file.seek(data + start)
            file.readinto(buffer.data)
        value = buffer.view(jnp.dtype(_DTYPES[entry["dtype"]])).reshape(entry["shape"])
        if shape and name.endswith("conv1d.weight") and value.shape[-1] == 1:
            value = value.swapaxes(1, 2)
        return _checked(stored, value, shape)

    def read_packed(self, module: str, shape: tuple[int, ...], dtype: str) -> Packed:
        words, scales = (self.read(f"{module}.{part}") for part in ("weight", "scales"))
        packing = Packing.of(module, shape[-1], words.shape[-1], scales.shape[-1])
        biases = self.read(f"{module}.biases", (*shape[:-1], scales.shape[-1]))
        if words.shape[:-1] != shape[:-1] or scales.shape != biases.shape:
            raise StartupError(f"{module} has parts of different sizes: get the model again")
        scales, biases = (part.astype(jnp.dtype(dtype)) for part in (scales, biases))
        return Packed(words, scales, biases, packing.bits)


def _checked(name: str, value: Any, shape: tuple[int, ...] | None) -> Any:
    if shape and value.shape != shape:
        raise StartupError(
            f"{name} has shape {value.shape}, but config.json implies {shape}: get the model again"
        )
    return value


def load_weights(files: list[Path], mesh: Mesh, dtype: str) -> Weights:
    spec = mesh.sharding.spec
    checkpoint, shapes, to_pack = _Checkpoint(files), spec.tensor_shapes(), spec.packed_at_load()
    # An MLX conversion is known by its convolutions.
    convolution = next((name for name in shapes if name.endswith("conv1d.weight")), None)
    converted = convolution is not None and checkpoint.read(convolution).shape[-1] == 1
    tensors: Tensors = {}
    # The largest first, while there is most room for its copies.
    for name, shape in sorted(shapes.items(), key=lambda item: -np.prod(item[1])):
        if f"{(module := name.removesuffix('.weight'))}.scales" in checkpoint.places:
            tensors[name] = jax.tree.map(
                partial(mesh.deal, name), checkpoint.read_packed(module, shape, dtype)
            )
            continue
        # Vectors are small, and norms and decay rates want the precision.
        is_matrix = len(shape) > 1 and "conv1d" not in name
        wanted = jnp.dtype(dtype) if is_matrix else np.float32
        value = checkpoint.read(name, shape).astype(wanted, copy=False)
        if needs_unit_offset(name, spec, converted):
            value = value + 1
        value = mesh.deal(
            name, value, partial(pack, packing=to_pack[name]) if name in to_pack else None
        )
        tensors[name] = jax.block_until_ready(value)  # type: ignore[no-untyped-call]
    return Weights.arrange(spec, tensors)
