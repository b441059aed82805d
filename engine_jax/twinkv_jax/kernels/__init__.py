"""The one seam for kernels: the model calls `Kernels`, and nothing else knows the device.

Shapes: B rows, T new tokens, H heads, G query heads per KV head, D head size (K and V for the
delta rule's keys and values), S tokens in a block of pages.
"""

import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from twinkv_common.model.sizing import Limits, round_up
from twinkv_common.model.spec import ModelSpec

from ..cache import PAGE, KvPool
from ..mesh import AXIS
from ..packed import Matrix, take_rows
from . import fused, native, xla


class Kernels(NamedTuple):
    cpu: bool
    block: int  # tokens that attention reads at a time
    native: bool = False
    fused: bool = False  # cuDNN's attention, for prefill
    spread: bool = False  # over several ranks

    @staticmethod
    def choose(spec: ModelSpec, limits: Limits) -> "Kernels":
        tuned, whole = os.environ.get("TWINKV_KERNELS") != "xla", round_up(limits.ctx, PAGE)
        if jax.default_backend() == "cpu":
            return Kernels(
                True, min(256, whole), tuned and native.load(), spread=limits.tp_size > 1
            )
        # On a GPU each turn of the attention loop costs a round trip to the host.
        block = min(4096, whole)
        suits = tuned and limits.dtype == "bfloat16"
        return Kernels(
            False, block, fused=suits and fused.works(spec, block), spread=limits.tp_size > 1
        )

    def settle(self, arrays: Any) -> None:
        """Called with the weights, once they are loaded."""
        if self.native and not self.spread:
            native.use_huge_pages(arrays)

    @property
    def tiles_at_once(self) -> int | None:
        """Of experts. A CPU is kept busy by one."""
        return None if self.cpu else 64

    def total(self, x: Array) -> Array:
        """The sum of the ranks' parts of a block's output."""
        return lax.psum(x, AXIS) if self.spread else x  # type: ignore[no-untyped-call]

    def embed(self, embedding: Matrix, tokens: Array) -> Array:
        if not self.spread:
            return take_rows(embedding, tokens)
        size = len(jax.tree.leaves(embedding)[0])
        is_own = tokens // size == lax.axis_index(AXIS)
        return self.total(jnp.where(is_own[..., None], take_rows(embedding, tokens % size), 0))

    def logits(self, x: Array, head: Matrix) -> Array:
        own = self.matmul(x, head)
        return lax.all_gather(own, AXIS, axis=own.ndim - 1, tiled=True) if self.spread else own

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
