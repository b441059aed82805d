"""The one seam for kernels: the model calls `Kernels`, and nothing else knows the device.

Shapes: B rows, T new tokens, H heads, G query heads per KV head, D head size (K and V for the
delta rule's keys and values), S tokens in a block of pages.
"""

import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from twinkv_common.sizing import Limits, round_up
from twinkv_common.spec import ModelSpec

from ..cache import PAGE, KvPool
from ..packed import Matrix
from . import fused, native, xla


class Kernels(NamedTuple):
    cpu: bool
    block: int  # tokens that attention reads at a time
    native: bool = False
    fused: bool = False  # cuDNN's attention, for prefill

    @staticmethod
    def choose(spec: ModelSpec, limits: Limits) -> "Kernels":
        tuned, whole = os.environ.get("TWINKV_KERNELS") != "xla", round_up(limits.ctx, PAGE)
        if jax.default_backend() == "cpu":
            return Kernels(True, min(256, whole), native=tuned and native.load())
        # On a GPU each turn of the attention loop costs a round trip to the host.
        block = min(4096, whole)
        suits = tuned and limits.dtype == "bfloat16"
        return Kernels(False, block, fused=suits and fused.works(spec, block))

    def settle(self, arrays: Any) -> None:
        """Called with the weights, once they are loaded."""
        if self.native:
            native.use_huge_pages(arrays)

    def matmul(self, x: Array, weight: Matrix) -> Array:
        """`x [..., in]` by `weight [out, in]`, accumulated in float32."""
        flat = x.reshape(-1, x.shape[-1])
        if self.native and native.can_multiply(weight):
            product = native.matmul(flat, weight)
        else:
            product = xla.matmul(flat, weight, weight_first=self.cpu)
        return jnp.reshape(product, (*x.shape[:-1], -1))

    def attention(
        self, queries: Array, pool: KvPool, table: Array, starts: Array, lengths: Array
    ) -> Array:
        """Causal attention of `queries [B,T,H,G,D]`, at `starts`, over `lengths` cached tokens."""
        if self.native and queries.shape[-1] % 8 == 0:
            return native.paged_attention(queries, pool, table, starts, lengths)
        is_fused = self.fused and queries.shape[1] >= fused.FEWEST_QUERIES
        attend = fused.attend if is_fused else xla.attend
        return xla.paged_attention(queries, pool, table, starts, lengths, self.block, attend)

    def delta_rule(
        self, inputs: tuple[Array, Array, Array, Array, Array], states: Array, lanes: Array
    ) -> tuple[Array, Array]:
        """As `xla.delta_rule`, on these lanes of `states`. A lane past the last is padding."""
        if self.native:
            return native.delta_rule(inputs, states, lanes)
        outputs, after = xla.delta_rule(*inputs, states.at[lanes].get(mode="clip"))
        return outputs, states.at[lanes].set(after, mode="drop")
