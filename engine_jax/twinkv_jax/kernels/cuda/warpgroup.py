"""What a warpgroup computes in its registers, in a form that both JAX's compiler and its
interpreter take.

The interpreter of older JAX knows neither register layouts nor a WGMMA with a transposed operand
or one in registers. There, and only there, these are the same sums in plain JAX.
"""

from collections.abc import Sequence
from functools import reduce
from inspect import signature
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

ROWS = 64  # of a WGMMA's result

_INTERPRETS_REGISTERS = jax.__version_info__ >= (0, 12, 1)
# Older JAX requires an index, and newer JAX takes none.
_WHOLE: dict[str, Any] = {"idx": ()} if "idx" in signature(plgpu.load).parameters else {}


class Warpgroup(NamedTuple):
    interpret: bool

    @property
    def _is_plain(self) -> bool:
        return self.interpret and not _INTERPRETS_REGISTERS

    def load(self, source: Any, layout: Any) -> Any:
        if self._is_plain:
            return jnp.asarray(source[...])
        return plgpu.load(source, **_WHOLE, layout=layout, optimized=False)

    def zeros(self, columns: int) -> Array:
        return self.cast(jnp.zeros((ROWS, columns), jnp.float32), plgpu.Layout.WGMMA)

    def per_row(self, value: float) -> Array:
        return self.cast(jnp.full(ROWS, value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))

    def indices(self, columns: int, axis: int) -> Array:
        iota = lax.broadcasted_iota(jnp.int32, (ROWS, columns), axis)
        return self.cast(iota, plgpu.Layout.WGMMA)

    def times_transposed(self, left: Any, right: Any) -> Array:
        """`left @ right.T`, both in shared memory. It returns once they have been read."""
        return self.sum_times_transposed([left], [right])

    def sum_times_transposed(self, lefts: Sequence[Any], rights: Sequence[Any]) -> Array:
        """The sum of several such products, in the registers of one."""
        pairs = list(zip(lefts, rights, strict=True))
        if self._is_plain:
            return reduce(jnp.add, (_dot(left[...], right[...].T) for left, right in pairs))

        def multiply(accumulator: Any) -> Any:
            for left, right in pairs:
                plgpu.wgmma(accumulator, left, right.transpose((1, 0)))
            return accumulator[...]

        product: Array = pl.run_scoped(
            multiply, plgpu.WGMMAAccumulatorRef((ROWS, rights[0].shape[0]), jnp.float32)
        )
        return product

    def add_product(self, total: Array, left: Array, right: Any) -> Array:
        """`total + left @ right`, with `right` in shared memory. It returns once that is read."""
        if self._is_plain:
            return total + _dot(left, right[...])

        def multiply(accumulator: Any) -> None:
            plgpu.wgmma(accumulator, left, right)

        accumulator = plgpu.WGMMAAccumulatorRef.init(total)  # type: ignore[no-untyped-call]
        summed: Array = pl.run_state(multiply)(accumulator)
        return summed

    def cast(self, x: Array, layout: Any) -> Array:
        if self._is_plain:
            return x
        laid_out: Array = plgpu.layout_cast(x, layout)
        return laid_out


def _dot(left: Array, right: Array) -> Array:
    return left.astype(jnp.float32) @ right.astype(jnp.float32)
