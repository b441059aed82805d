"""A warpgroup's operations on a panel, which is 64 rows of a matrix, laid out as WGMMA needs."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from .warpgroup import ROWS, Warpgroup

PANEL = ROWS
WIDEST_SWIZZLE = 128  # in bytes
Ref = Any

_WGMMA = plgpu.Layout.WGMMA


class PanelRegisters(Warpgroup):
    def with_accumulators(self, body: Callable[..., None], count: int, columns: int) -> None:
        """Calls `body` with `count` panels of zeros."""
        shape = (PANEL, columns)
        if not self._is_plain:
            pl.run_scoped(body, *[plgpu.WGMMAAccumulatorRef(shape, jnp.float32)] * count)
            return

        def from_zero(*accumulators: Ref) -> None:
            for accumulator in accumulators:
                accumulator[...] = jnp.zeros(shape, jnp.float32)
            body(*accumulators)

        pl.run_scoped(from_zero, *[plgpu.SMEM(shape, jnp.float32)] * count)

    def multiply(self, accumulator: Ref, panel: Array | Ref, x: Ref) -> None:
        """Starts to add `panel [64, K]` by `x [tokens, K]`, and waits for the product before."""
        if self._is_plain:
            accumulator[...] += jnp.dot(panel[...], x[...].T, preferred_element_type=jnp.float32)
            return
        plgpu.wgmma(accumulator, panel, x.transpose((1, 0)))
        plgpu.wgmma_wait(1)

    def load_column(self, source: Ref) -> Any:
        """One value for each row of a panel."""
        return self.load(source, _WGMMA.reduce(1))

    def add_column(self, panel: Array, source: Ref) -> Array:
        column = self.load_column(source).astype(panel.dtype)
        return panel + lax.broadcast_in_dim(column, panel.shape, (0,))

    def load_repeated(self, words: Ref, columns: slice, times: int) -> Array:
        """Each word, in 4 or 8 columns in a row."""
        layout = _word_layout(times)
        loaded = self.load_part(words, columns, layout)
        if self.interpret:
            return jnp.repeat(loaded, times, axis=1)
        shape = (PANEL, loaded.shape[1] * times)
        repeat = plgpu.inline_mgpu(  # type: ignore[no-untyped-call]
            arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(shape, words.dtype, _WGMMA)
        )(lambda _, held: _fill_pairs(held, shape))
        repeated: Array = repeat(loaded)
        return repeated

    def column_numbers(self, columns: int) -> Array:
        if self._is_plain:
            return lax.broadcasted_iota(jnp.uint32, (PANEL, columns), 1)
        numbers: Array = plgpu.broadcasted_iota(jnp.uint32, (PANEL, columns), 1, layout=_WGMMA)
        return numbers

    def store_transposed(self, target: Ref, panel: Array) -> None:
        if self._is_plain:
            target[...] = panel.T
            return
        transposed = plgpu.layout_cast(panel, plgpu.Layout.WGMMA_TRANSPOSED)
        if hasattr(plgpu, "store"):  # newer JAX must be told that a warp may write half a sector
            plgpu.store(target.transpose((1, 0)), transposed, optimized=False)
        else:
            target.transpose((1, 0))[...] = transposed

    def load_part(self, source: Ref, columns: slice, layout: Any = _WGMMA) -> Array:
        """Swizzled memory can be sliced only into whole tiles. The compiler drops unused loads."""
        width = math.gcd(source.shape[1], WIDEST_SWIZZLE // source.dtype.itemsize)
        start = columns.start - columns.start % width
        tile: Array = self.load(source.at[:, start : start + width], layout)
        return tile[:, columns.start - start : columns.stop - start]


def _word_layout(levels_per_word: int) -> Any:
    """Gives each thread the words that its levels are in.

    In WGMMA's layout four threads share a row, and each has two of every eight columns. So all
    four need a word of eight levels, and two need a word of four.
    """
    if levels_per_word == 8:
        tiling = plgpu.Tiling(((PANEL, 4), (16, 4), (8, 4)))  # four words are loaded at once
        return plgpu.Layout.TILED(
            tiling, warp_dims=(-6,), lane_dims=(-2, plgpu.Replicated(4)), vector_dim=-1
        )
    tiling = plgpu.Tiling(((PANEL, 2), (16, 2), (8, 2), (1,)))
    return plgpu.Layout.TILED(
        tiling, warp_dims=(-7,), lane_dims=(-3, -2, plgpu.Replicated(2)), vector_dim=-1
    )


def _fill_pairs(words: Any, shape: tuple[int, int]) -> Any:
    """A thread's nth word of a row fills its nth pair of columns. No value changes threads."""
    pair = ir.VectorType.get((2,), words.mlir_dtype)
    # Registers are ordered by column, and then by which of the thread's two rows they are in.
    pairs = [
        vector.broadcast(pair, vector.extract(register, [], [index]))
        for rows in words.registers.reshape(-1, 2)
        for index in range(words.layout.vector_length)
        for register in rows
    ]
    registers = np.asarray(pairs, dtype=object).reshape(mgpu.WGMMA_LAYOUT.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=False)
