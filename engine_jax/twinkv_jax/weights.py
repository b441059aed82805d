"""Safetensors to device arrays, one tensor at a time."""

import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import safe_open

from twinkv_common.errors import StartupError
from twinkv_common.spec import ModelSpec

Tensors = dict[str, jax.Array]

_PREFIX = re.compile(r"^(model\.language_model\.|language_model\.(model\.)?|model\.)")


class Weights(NamedTuple):
    embedding: jax.Array
    layers: list[Tensors]  # under the checkpoint's names, less `layers.N.`
    norm: jax.Array
    head: jax.Array
    mtp: Tensors  # less `mtp.` and `layers.0.`; empty unless in use


def load_weights(files: list[Path], spec: ModelSpec, dtype: str) -> Weights:
    shapes = spec.tensor_shapes()
    tensors: Tensors = {}
    converted = False
    for path in files:
        with safe_open(path, framework="numpy") as file:
            for stored in file.keys():  # noqa: SIM118 - not a dict
                if (name := _PREFIX.sub("", stored)) not in shapes:
                    continue
                value = file.get_tensor(stored)
                if name.endswith("conv1d.weight") and value.shape[-1] == 1:
                    converted, value = True, value.swapaxes(1, 2)
                if value.shape != shapes[name]:
                    raise StartupError(
                        f"{stored} has shape {value.shape}, but config.json implies"
                        f" {shapes[name]}: get the model again"
                    )
                # Vectors are small, and norms and decay rates want the precision.
                wanted = jnp.dtype(dtype) if value.ndim == 2 else np.float32
                tensors[name] = jax.device_put(value.astype(wanted, copy=False))
    if missing := sorted(shapes.keys() - tensors.keys()):
        raise StartupError(f"the weights lack {missing[0]}: get the model again")
    # Qwen3.5 scales by 1 + w. MLX conversions, known by their convolutions, have the 1 added.
    for name in tensors:
        as_published = name.startswith("mtp.") or (spec.architecture == "qwen3_5" and not converted)
        if as_published and "norm" in name and "linear_attn" not in name:
            tensors[name] += 1
    layers: list[Tensors] = [{} for _ in spec.recurrent_layers]
    for name, tensor in tensors.items():
        if name.startswith("layers."):
            _, index, rest = name.split(".", 2)
            layers[int(index)][rest] = tensor
    mtp = {k[4:].removeprefix("layers.0."): v for k, v in tensors.items() if k.startswith("mtp.")}
    embedding = tensors["embed_tokens.weight"]
    return Weights(
        embedding, layers, tensors["norm.weight"], tensors.get("lm_head.weight", embedding), mtp
    )
