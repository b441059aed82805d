"""How the delta rule's kernels lay a head out in the registers of a block's 128 threads."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from twinkv_common.model.layers import GatedDelta
from twinkv_common.model.spec import ModelSpec

from .warpgroup import Warpgroup

# Newer JAX would otherwise infer layouts of its own.
COMPILER_PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)

HEAD = 128  # the size of a key, and of a value

# `[K, V]`. A thread has 4 columns of every fourth row, and a warp has 32 whole columns. So a warp
# loads whole cache lines, and a sum over K stays within it.
MATRIX = plgpu.Layout.TILED(
    plgpu.Tiling(((4, HEAD), (32,), (4,))), warp_dims=(-3,), lane_dims=(-4, -2), vector_dim=-1
)
KEY = MATRIX.reduce(1)
VALUE = MATRIX.reduce(0)

# `[T, HEAD]`. A thread has one channel of every token.
TOKENS = plgpu.Layout.TILED(
    plgpu.Tiling(((1, HEAD), (32,), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)
CHANNELS = TOKENS.reduce(0)

# `[T, HEAD]`, in pairs of channels, because a store to global memory takes 4 bytes or more.
_PAIRS = plgpu.Layout.TILED(
    plgpu.Tiling(((1, HEAD), (64,), (2,))),
    warp_dims=(plgpu.Replicated(2), -3),
    lane_dims=(-2,),
    vector_dim=-1,
)


def head_slice(head: Any) -> Any:
    return pl.ds(head * HEAD, HEAD)


def trial_layers(spec: ModelSpec) -> list[GatedDelta]:
    """The model's kinds of layer that these kernels serve, cut down to two key heads at most."""
    layers = []
    for layer in spec.layers:
        mixer = layer.mixer
        if isinstance(mixer, GatedDelta) and mixer.key_dim == mixer.value_dim == HEAD:
            key_heads = min(2, mixer.key_heads)
            value_heads = key_heads * mixer.value_heads // mixer.key_heads
            layers.append(replace(mixer, key_heads=key_heads, value_heads=value_heads))
    return list(dict.fromkeys(layers))


class HeadRegisters(Warpgroup):
    """More of a warpgroup's operations, which the delta rule needs."""

    def copy(self, source: Any, target: Any) -> None:
        """Copy `[T, HEAD]` to global memory."""
        if source.shape[0] > 1:
            target[...] = self.load(source, _PAIRS)
        else:
            target[0] = self.load(source.at[0], _PAIRS.reduce(0))

    def load_tokens(self, ref: Any) -> Any:
        """Load `[T, HEAD]`. The oldest JAX takes one row of a wider array only as a vector."""
        if ref.shape[0] > 1:
            return self.load(ref, TOKENS)
        return self.spread(self.load(ref.at[0], CHANNELS), ref.shape, axis=1, layout=TOKENS)

    def spread(self, vector: Array, shape: tuple[int, int], *, axis: int, layout: Any) -> Any:
        """The matrix that has `vector` along `axis`, repeated along the other."""
        return self.cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)

    def recall(self, matrix: Array, key: Array) -> Any:
        return (matrix * self.spread(key, (HEAD, HEAD), axis=0, layout=MATRIX)).sum(0)

    def outer(self, key: Array, value: Array) -> Any:
        keys = self.spread(key, (HEAD, HEAD), axis=0, layout=MATRIX)
        return keys * self.spread(value, (HEAD, HEAD), axis=1, layout=MATRIX)

    def multiply(
        self,
        total: Array,
        left: Any,
        right: Any,
        *,
        transpose_left: bool = False,
        transpose_right: bool = False,
    ) -> Array:
        """As `add_product`. An operand that is in shared memory may be transposed."""
        if self._is_plain:
            left, right = left[...].astype(jnp.float32), right[...].astype(jnp.float32)
        if transpose_left:
            left = left.transpose((1, 0))
        if transpose_right:
            right = right.transpose((1, 0))
        return self.add_product(total, left, right)

    def store_transposed(self, ref: Any, x: Array) -> None:
        if self._is_plain:
            ref[...] = x.T
        else:
            ref.transpose((1, 0))[...] = self.cast(x, plgpu.Layout.WGMMA_TRANSPOSED)
