"""The kernel behind `packed_matmul` and `grouped_matmul`.

A block is one warpgroup, which multiplies a tile of tokens by one or two panels of 64 outputs. The
weights are WGMMA's left operand: that one may come from registers, where they are unpacked, and
the right one may be as narrow as 8 tokens. Blocks are small enough for several to share an SM, so
that one unpacks while another multiplies.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...weights.packed import Matrix, product_type
from ..mlp import ActivationFunction
from .mosaic import PROCESSORS, interpreter
from .panels import PANEL, WIDEST_SWIZZLE, PanelRegisters, Ref
from .unpacking import Form, Parts, form_of, parts_of, unpack_panel

ALIGNMENT = 8  # a tile starts at a multiple of this many tokens
TILE_SIZES = (8, 32, 128)

_STEPS = (256, 128, 192, 64)  # by preference: 192 would cut groups of 128
_SHARED_BYTES = 222 * 1024  # of an SM, less what each block needs beside its buffers
_MOST_STAGES = 8
_MOST_SPLITS = 8


class Tiles(NamedTuple):
    """Each tile's work, where the matrices are stacks of experts."""

    experts: Array
    sources: Array  # its first row in the input
    targets: Array  # its first row in the output
    counts: Array  # its tokens, of which it may have none


class Plan(NamedTuple):
    """How a product is cut into blocks, and a block's work into steps."""

    form: Form
    tiles: int
    tile_size: int
    panels: int  # of each matrix, in a block
    step: int  # the inputs that are copied to shared memory at a time
    stages: int  # the steps that shared memory holds
    splits: int  # the blocks that share a row's inputs

    @property
    def bands(self) -> int:
        """The blocks that share the outputs."""
        return self.form.outputs // (self.panels * PANEL)

    @property
    def steps(self) -> int:
        return self.form.inputs // self.step // self.splits

    @property
    def piece(self) -> int:
        """The inputs that are unpacked at a time, which must share a scale."""
        return min(self.form.group, 64)


_GroupFactors = list[list[Array]]  # for each panel, its scales and then any biases


class _Panel(NamedTuple):
    values: Ref
    factors: list[Ref]


def can_multiply(matrices: Sequence[Matrix]) -> bool:
    form = form_of(matrices[0])
    return (
        len({(type(matrix), form_of(matrix)) for matrix in matrices}) == 1
        and all(product_type(matrix) == jnp.bfloat16 for matrix in matrices)
        and form.outputs % PANEL == 0
        and form.inputs % min(_STEPS) == 0
        and form.group in (32, 64, 128, form.inputs)
    )


def tile_size_for(tokens: float) -> int:
    return next((size for size in TILE_SIZES if size >= tokens), max(TILE_SIZES))


def plan_for(matrices: Sequence[Matrix], tiles: int, tile_size: int, may_split: bool) -> Plan:
    form = form_of(matrices[0])
    is_wide = tile_size == max(TILE_SIZES)

    # A second panel halves the reads of the tokens, which in a wide tile outweigh the weights.
    pairs, spare = divmod(form.outputs, 2 * PANEL)
    panels = 1
    if is_wide and len(matrices) == 1 and not spare and tiles * pairs >= PROCESSORS:
        panels = 2

    # A narrow tile waits on memory, so it needs more copies under way.
    blocks_per_sm, fewest_stages = (2, 2) if is_wide else (3, 3)
    bytes_per_input = 2 * tile_size + len(matrices) * panels * PANEL * form.bits // 8
    inputs_held = _SHARED_BYTES // blocks_per_sm // bytes_per_input
    step = next(
        step for step in _STEPS if form.inputs % step == 0 and fewest_stages * step <= inputs_held
    )
    plan = Plan(form, tiles, tile_size, panels, step, stages=1, splits=1)

    if may_split:
        # Each split's float32 sums are written and read again, which must stay below the weights.
        affordable = form.inputs * form.bits // 8 // (3 * 8 * tile_size)
        most = min(_MOST_SPLITS, affordable, PROCESSORS * blocks_per_sm // (tiles * plan.bands))
        divisors = [count for count in range(1, most + 1) if plan.steps % count == 0]
        plan = plan._replace(splits=max(divisors, default=1))
    return plan._replace(stages=min(inputs_held // step, plan.steps, _MOST_STAGES))


def multiply(
    x: Array,
    matrices: Sequence[Matrix],
    plan: Plan,
    *,
    dtype: Any,
    rows: int,
    activation: ActivationFunction | None,
    interpret: bool,
    tiles: Tiles | None = None,
    biases: Sequence[Array] = (),
) -> Array:
    """`x [rows, in]` by one matrix, or `activation(first product, second product)`.

    The result is `[splits, rows, out]`. With no `tiles`, the tiles are consecutive and full. With
    them, rows that no tile has are left unwritten, and `x` must reach to the end of a full tile.
    `biases` has one `[..., out]` for each matrix, and needs a plan with no splits.
    """
    parts = [parts_of(matrix) for matrix in matrices]
    operands, structure = jax.tree.flatten((x, parts, tiles, list(biases)))
    values = parts[0].values
    columns = values.shape[-1] * plan.step // plan.form.inputs

    def kernel(*refs: Ref) -> None:
        *inputs, output, x_stages, panel_stages, barriers = refs
        ring = _Ring(x_stages, panel_stages, barriers)
        _run_block(
            plan,
            PanelRegisters(interpret),
            activation,
            ring,
            output,
            *jax.tree.unflatten(structure, inputs),
        )

    panels = len(matrices) * plan.panels
    panel_swizzle = math.gcd(WIDEST_SWIZZLE, columns * values.dtype.itemsize)
    product: Array = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((plan.splits, rows, plan.form.outputs), dtype),  # type: ignore[no-untyped-call]
        scratch_types=[
            _swizzled((plan.stages, plan.tile_size, plan.step), x.dtype, 2 * plan.piece),
            _swizzled((plan.stages, panels, PANEL, columns), values.dtype, panel_swizzle),
            plgpu.Barrier(num_arrivals=1 + panels, num_barriers=plan.stages),
        ],
        grid=(plan.splits * plan.bands * plan.tiles,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpreter(interpret),
    )(*operands)
    return product


class _Ring(NamedTuple):
    """Shared memory for the steps whose copies are under way, and a barrier for each."""

    x: Ref
    panels: Ref
    barriers: Ref


def _swizzled(shape: tuple[int, ...], dtype: Any, swizzle: int) -> Any:
    tiling = plgpu.TilingTransform((8, swizzle // dtype.itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))


def _run_block(
    plan: Plan,
    registers: PanelRegisters,
    activation: ActivationFunction | None,
    ring: _Ring,
    output: Ref,
    x: Ref,
    matrices: list[Parts],
    tiles: Tiles | None,
    biases: list[Ref],
) -> None:
    # Blocks that read the same weights are neighbours, so that they meet in the L2 cache.
    block = lax.axis_index("block")
    if tiles is None:
        tile, band = block % plan.tiles, block // plan.tiles % plan.bands
    else:  # an expert seldom has two tiles, and the empty tiles are best left to the end
        tile, band = block // plan.bands % plan.tiles, block % plan.bands
    split = block // (plan.tiles * plan.bands)
    bands = [pl.ds((band * plan.panels + index) * PANEL, PANEL) for index in range(plan.panels)]

    expert: tuple[Array, ...] = ()
    source = target = tile * plan.tile_size
    if tiles is not None:
        expert = (tiles.experts[tile],)
        source = pl.multiple_of(tiles.sources[tile], ALIGNMENT)
        target = tiles.targets[tile]
        count = tiles.counts[tile]

    def store(outputs: Any, product: Array, start: int, size: int) -> None:
        place = output.at[split, pl.ds(target + start, size), outputs]
        registers.store_transposed(place, product[:, start : start + size])

    def run(*accumulators: Ref) -> None:
        panels = [
            _Panel(values.at[*expert, rows], [factor.at[*expert, rows] for factor in factors])
            for values, factors in matrices
            for rows in bands
        ]
        tokens = x.at[pl.ds(source, plan.tile_size)]
        _accumulate(plan, registers, ring, tokens, panels, accumulators, split * plan.steps)
        products = [accumulator[...] for accumulator in accumulators]
        if biases:
            own_biases = [bias.at[*expert, rows] for bias in biases for rows in bands]
            products = [
                registers.add_column(product, bias)
                for product, bias in zip(products, own_biases, strict=True)
            ]
        if activation:
            gate, up = products
            products = [activation(gate, up)]
        for rows, product in zip(bands, products, strict=True):
            product = product.astype(output.dtype)
            if tiles is None:
                store(rows, product, 0, plan.tile_size)
                continue
            # The rows past a tile's tokens are the next expert's.
            for start in range(0, plan.tile_size, ALIGNMENT):
                pl.when(start < count)(partial(store, rows, product, start, ALIGNMENT))

    work = partial(registers.with_accumulators, run, len(matrices) * plan.panels, plan.tile_size)
    if tiles is None:
        work()
    else:
        pl.when(count > 0)(work)


def _accumulate(
    plan: Plan,
    registers: PanelRegisters,
    ring: _Ring,
    x: Ref,
    panels: list[_Panel],
    accumulators: Sequence[Ref],
    first_step: Array,
) -> None:
    columns = ring.panels.shape[-1]
    pieces = plan.step // plan.piece
    group = plan.form.group

    def start_copies(step: Array | int, stage: Array | int) -> None:
        barrier = ring.barriers.at[stage]
        inputs = pl.ds((first_step + step) * plan.step, plan.step)
        plgpu.copy_gmem_to_smem(x.at[:, inputs], ring.x.at[stage], barrier)
        for index, panel in enumerate(panels):
            values = panel.values.at[:, pl.ds((first_step + step) * columns, columns)]
            plgpu.copy_gmem_to_smem(values, ring.panels.at[stage, index], barrier)

    def load_factors(step: Array | int) -> list[_GroupFactors]:
        """For each group. Their rows may be too short for TMA, so threads load them."""
        first_group = (first_step + step) * plan.step // group
        return [
            [
                [registers.load_column(factor.at[:, first_group + index]) for factor in factors]
                for _, factors in panels
            ]
            for index in range(pl.cdiv(plan.step, group))
        ]

    def run_step(step: Array, factors: list[_GroupFactors]) -> list[_GroupFactors]:
        next_factors = load_factors(jnp.minimum(step + 1, plan.steps - 1))
        stage = lax.rem(step, plan.stages)
        plgpu.barrier_wait(ring.barriers.at[stage])
        for piece in range(pieces):
            tokens = ring.x.at[stage, :, pl.ds(piece * plan.piece, plan.piece)]
            part = slice(piece * columns // pieces, (piece + 1) * columns // pieces)
            for index, accumulator in enumerate(accumulators):
                values = ring.panels.at[stage, index]
                own_factors = factors[piece * plan.piece // group][index]
                weights = unpack_panel(registers, values, part, own_factors, plan.form.bits)
                registers.multiply(accumulator, weights, tokens)
        plgpu.wgmma_wait(0)

        @pl.when(step + plan.stages < plan.steps)
        def refill() -> None:
            # This orders the step's reads before the copy that overwrites them.
            plgpu.commit_smem()  # type: ignore[no-untyped-call]
            start_copies(step + plan.stages, stage)

        return next_factors

    for stage in range(plan.stages):
        start_copies(stage, stage)
    lax.fori_loop(0, plan.steps, run_step, load_factors(0))
