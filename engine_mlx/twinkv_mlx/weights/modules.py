"""Loaded weights as mlx.nn's and mlx-lm's modules, each packed or plain as its weight is."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import mlx.core as mx
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx_lm.models.mla import MultiLinear
from mlx_lm.models.switch_layers import SwitchLinear

from twinkv_common.errors import StartupError
from twinkv_common.model.layers import Norm
from twinkv_common.model.quantization import Packing

from .. import dispatch

Transform = Callable[[mx.array], mx.array]


class LoadedWeight(NamedTuple):
    shape: tuple[int, ...]  # as this rank declares it, before any packing
    tensors: Mapping[str, mx.array]  # "weight", and for a packed one its scales and so on
    packing: Packing | None
    output_scale: mx.array | None = None  # in float32, on each output of the product


class TypedEmbedding:
    """An `Embedding` or a `QuantizedEmbedding` whose vectors have the model's type.

    MLX unpacks its float formats to bfloat16, which would turn a float16 model's steps to float32.
    """

    def __init__(self, module: Any, dtype: mx.Dtype) -> None:
        self._module = module
        self._dtype = dtype
        self.as_linear: Transform = module.as_linear

    def __call__(self, tokens: mx.array) -> mx.array:
        vectors: mx.array = self._module(tokens)
        return vectors.astype(self._dtype)


class Weights:
    """One rank's weights whose names start with a prefix. Layers build themselves from it."""

    def __init__(
        self, loaded: Mapping[str, LoadedWeight], dtype: mx.Dtype, prefix: str = ""
    ) -> None:
        self._loaded = loaded
        self._dtype = dtype
        self._prefix = prefix

    def under(self, name: str) -> "Weights":
        return Weights(self._loaded, self._dtype, f"{self._prefix}{name}.")

    def tensor(self, name: str) -> mx.array:
        """A weight that is never packed."""
        return self._loaded[self._prefix + name].tensors["weight"]

    def norm(self, norm: Norm) -> Transform:
        if not norm.weighted:
            return lambda x: mx.fast.rms_norm(x, None, norm.eps)
        module: Transform = self._fill(norm.name, RMSNorm(norm.size, norm.eps))
        return module

    def optional_norm(self, norm: Norm | None) -> Transform:
        """A norm that a layer does not declare leaves its input as it is."""
        if norm is None:
            return lambda x: x
        return self.norm(norm)

    def linear(self, name: str) -> Transform:
        weight = self._weight_of(name)
        outputs, inputs = weight.shape
        module = self._fill(name, Linear(inputs, outputs, bias=self._has_bias(name)))
        if weight.output_scale is not None:
            return _ScaledProduct(module, weight.output_scale, bias=module.pop("bias", None))
        return cast(Transform, module)

    def grouped_linear(self, name: str, groups: int) -> Transform:
        """Each of `groups` equal parts of the input goes through its own part of the rows."""
        weight = self._weight_of(name)
        outputs, inputs = weight.shape
        module: Any = MultiLinear(inputs, outputs // groups, groups)
        if weight.packing:
            module = _quantized(module, weight.packing)
        tensors = {key: mx.unflatten(part, 0, (groups, -1)) for key, part in weight.tensors.items()}
        module.load_weights(list(tensors.items()))

        def product(x: mx.array) -> mx.array:
            by_group: mx.array = module(x.reshape(-1, groups, inputs).swapaxes(0, 1))
            return by_group.swapaxes(0, 1).reshape(*x.shape[:-1], outputs)

        if weight.output_scale is not None:
            return _ScaledProduct(product, weight.output_scale)
        return product

    def embedding(self, name: str) -> TypedEmbedding:
        if self._weight_of(name).output_scale is not None:
            raise StartupError(f"MLX cannot hold {name} in this format: use --backend jax")
        vocab, width = self._weight_of(name).shape
        return TypedEmbedding(self._fill(name, Embedding(vocab, width)), self._dtype)

    def switch_linear(self, name: str) -> Any:
        """One projection of all the experts, which is called as a `SwitchLinear` is."""
        weight = self._weight_of(name)
        experts, outputs, inputs = weight.shape
        module = self._fill(name, SwitchLinear(inputs, outputs, experts, bias=self._has_bias(name)))
        if weight.output_scale is not None:
            return _ScaledProduct(module, weight.output_scale, bias=module.pop("bias", None))
        if not weight.packing and not dispatch.metal_chip():
            return _in_float32(module)
        return module

    def _weight_of(self, module: str) -> LoadedWeight:
        return self._loaded[f"{self._prefix}{module}.weight"]

    def _has_bias(self, module: str) -> bool:
        return f"{self._prefix}{module}.bias" in self._loaded

    def _fill(self, name: str, module: Any) -> Any:
        """MLX is lazy, so the random weights that a module starts with are never computed."""
        weight = self._weight_of(name)
        if weight.packing:
            module = _quantized(module, weight.packing)
        tensors = dict(weight.tensors)
        if self._has_bias(name):
            tensors["bias"] = self.tensor(f"{name}.bias")
        return module.load_weights(list(tensors.items()))


def _quantized(module: Any, packing: Packing) -> Any:
    return module.to_quantized(packing.group, packing.bits, packing.format.mlx_mode)


def _in_float32(module: Any) -> Any:
    """On a CPU, MLX multiplies by unpacked experts only in float32."""

    def product(x: mx.array, experts: mx.array, sorted_indices: bool = False) -> mx.array:
        wide: mx.array = module(x.astype(mx.float32), experts, sorted_indices)
        return wide.astype(x.dtype)

    return product


class _ScaledProduct:
    """A packed linear layer, or a stack of them, with a scale that MLX's format lacks."""

    def __init__(self, module: Any, scale: mx.array, bias: mx.array | None = None) -> None:
        self._bias = bias  # which follows the scale, and so is not the module's
        self._module = module
        self._scale = scale

    def __call__(self, x: mx.array, experts: mx.array | None = None, **options: bool) -> mx.array:
        def chosen(vectors: mx.array) -> mx.array:
            return vectors if experts is None else vectors[experts][..., None, :]

        # A product that is not yet scaled may overflow float16.
        wide = x.astype(mx.float32) if x.dtype == mx.float16 else x
        product = self._module(wide) if experts is None else self._module(wide, experts, **options)
        output: mx.array = product * chosen(self._scale)
        if self._bias is not None:
            output = output + chosen(self._bias)
        return output.astype(x.dtype)
