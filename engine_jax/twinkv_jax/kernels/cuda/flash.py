"""Flash attention over pages, the body of the decode and the prefill kernel.

The work is a list of segments. A segment is one tile of queries against a run of its row's pages,
and gives a partial result, which `merge` combines with the tile's others. A block takes some
consecutive segments for one KV head. In it, one warpgroup loads pages into a ring of buffers, and
one or two more each attend with up to 64 queries.

The G query heads of a KV head count as more queries: query `t * G + g` is head g of token t.

A head of over 256 channels is too wide for one warpgroup's registers, so it is cut into two slices.
Both warpgroups then compute the scores of the same queries, and each a slice of their output.
"""

import math
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from twinkv_common.model.sizing import round_up

from ...cache.pool import PAGE, KvPool, from_bits
from ..xla.attention import UNSEEN
from .mosaic import PROCESSORS, interpreter
from .warpgroup import ROWS, Warpgroup

MOST_STAGES = 6  # the pages that a block loads ahead

_INTERPRETER_PROCESSORS = 4  # it runs one block at a time, and each costs it much
_SHARED_BYTES = 224 * 1024  # of a processor's 227 KiB; the rest is for barriers and the like
_SWIZZLE_ROWS = 8
_WGMMA_DEPTH = 16
_MOST_WARPGROUPS = 2  # that attend in a block
_WIDEST_SLICE = 256  # a warpgroup's registers hold no wider a result


class Segments(NamedTuple):
    """One entry for each segment. One with no pages is skipped, and its result is any bits."""

    row: Array
    tile: Array  # among the row's tiles of queries
    first_page: Array  # a column of the page table
    end_page: Array
    start: Array  # the position of the row's first query
    length: Array  # of the row's keys


class Window(NamedTuple):
    tokens: int  # that a query sees, counting its own
    # If so, a row's pages are a ring of the tokens before its queries. If not, they are in order.
    is_ring: bool


class Partials(NamedTuple):
    outputs: Array  # [..., H, queries, D]
    log_totals: Array  # [..., H, queries], to the base 2


class Tiling(NamedTuple):
    """How a row's queries for one KV head are cut into tiles."""

    tiles: int
    parts: int  # of a tile's queries
    rows: int  # the queries of each part
    slices: int  # of a head's channels

    @staticmethod
    def of(queries: int, dim: int) -> "Tiling":
        slices = math.ceil(dim / _WIDEST_SLICE)
        if queries <= ROWS:
            return Tiling(tiles=1, parts=1, rows=round_up(queries, _SWIZZLE_ROWS), slices=slices)
        parts = _MOST_WARPGROUPS if slices == 1 else 1
        tiles = math.ceil(queries / (parts * ROWS))
        return Tiling(tiles=tiles, parts=parts, rows=ROWS, slices=slices)

    @property
    def size(self) -> int:
        return self.parts * self.rows

    @property
    def warpgroups(self) -> int:
        """Those that attend in a block: one for each part, or one for each slice."""
        return self.parts * self.slices


def serves_heads(dim: int, bits: Array) -> bool:
    slices = Tiling.of(1, dim).slices
    fits = slices <= _MOST_WARPGROUPS and dim % (slices * _WGMMA_DEPTH) == 0
    return fits and bits.dtype == jnp.uint16


def resident_blocks(tiling: Tiling, dim: int, interpret: bool) -> int:
    """How many blocks the card runs at once."""
    if interpret:
        return _INTERPRETER_PROCESSORS
    processors: int = getattr(jax.devices()[0], "core_count", PROCESSORS)
    return processors * _blocks_per_processor(tiling, dim)


def _blocks_per_processor(tiling: Tiling, dim: int) -> int:
    """A page of small heads loads faster than one warpgroup can attend to it."""
    return 2 if tiling.warpgroups == 1 and dim <= 64 else 1


def attend_segments(
    queries: Array,
    pool: KvPool,
    table: Array,
    segments: Segments,
    bounds: Array,
    *,
    window: Window | None = None,
    interpret: bool,
) -> Partials:
    """Each segment's result. Block b takes the segments from `bounds[b]` up to `bounds[b + 1]`."""
    _, count, heads, group, dim = queries.shape
    tiling = Tiling.of(count * group, dim)
    body = _Body(tiling, group=group, dim=dim, window=window, warpgroup=Warpgroup(interpret))
    results = (len(segments.row), heads, tiling.warpgroups)
    outputs, log_totals = plgpu.kernel(
        body.run,
        out_type=(
            jax.ShapeDtypeStruct((*results, tiling.rows, body.width), jnp.bfloat16),  # type: ignore[no-untyped-call]
            jax.ShapeDtypeStruct((*results, ROWS), jnp.float32),  # type: ignore[no-untyped-call]
        ),
        scratch_types=body.scratch(),
        grid=(len(bounds) - 1, heads),
        grid_names=("block", "head"),
        num_threads=tiling.warpgroups + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            reduction_scratch_bytes=0,  # a row of scores is all in one warp
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
        interpret=interpreter(interpret),
    )(
        _to_tiles(queries, tiling),
        *(from_bits(pages).reshape(len(pages), PAGE, -1, body.width) for pages in pool),
        table,
        jnp.stack(segments),
        bounds,
    )
    by_slice = outputs.reshape(-1, heads, tiling.slices, tiling.size, body.width)
    return Partials(
        outputs=by_slice.swapaxes(2, 3).reshape(-1, heads, tiling.size, dim),
        log_totals=log_totals[:, :, : tiling.parts, : tiling.rows].reshape(-1, heads, tiling.size),
    )


def merge(partials: Partials, is_live: Array) -> Partials:
    """Combine `partials [N, splits, ...]` where `is_live [N, splits]`. None at all give zeros."""
    is_live = is_live[:, :, None, None]
    log_totals = jnp.where(is_live, partials.log_totals, UNSEEN)
    outputs = jnp.where(is_live[..., None], partials.outputs, 0)
    # This is one kernel, where a maximum and then a sum would be two.
    log_total = lax.reduce(log_totals, UNSEEN, jnp.logaddexp2, (1,))
    shares = jnp.exp2(log_totals - log_total[:, None])
    return Partials(outputs=(shares[..., None] * outputs).sum(1), log_totals=log_total)


def from_tiles(merged: Partials, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Each tile's result as `xla.attend` gives it, for queries of this shape."""
    log_totals = _from_tiles(merged.log_totals[..., None], (*shape[:-1], 1))
    return _from_tiles(merged.outputs, shape), log_totals * math.log(2)


def _from_tiles(tiles: Array, shape: tuple[int, ...]) -> Array:
    """`[B * tiles, H, queries, D]` as `shape`, which is `[B, T, H, G, D]`."""
    rows, count, heads, group, dim = shape
    by_head = tiles.reshape(rows, -1, *tiles.shape[1:]).swapaxes(1, 2).reshape(rows, heads, -1, dim)
    return by_head[:, :, : count * group].reshape(rows, heads, count, group, dim).swapaxes(1, 2)


def _to_tiles(queries: Array, tiling: Tiling) -> Array:
    """`[B, H, tiles * warpgroups, rows, D / slices]`, scaled for a softmax in powers of 2."""
    rows, count, heads, group, dim = queries.shape
    scaled = (queries * (math.log2(math.e) / math.sqrt(dim))).astype(jnp.bfloat16)
    by_head = scaled.swapaxes(1, 2).reshape(rows, heads, count * group, dim)
    padding = tiling.tiles * tiling.size - count * group
    padded = jnp.pad(by_head, ((0, 0), (0, 0), (0, padding), (0, 0)))
    width = dim // tiling.slices
    by_slice = padded.reshape(rows, heads, -1, tiling.rows, tiling.slices, width).swapaxes(3, 4)
    return by_slice.reshape(rows, heads, -1, tiling.rows, width)


class _Global(NamedTuple):
    """The kernel's operands and results, in global memory. To a pool, each slice is a head."""

    queries: Any
    keys: Any
    values: Any
    table: Any
    segments: Any
    bounds: Any
    outputs: Any
    log_totals: Any

    def segment(self, index: Array, *fields: str) -> list[Array]:
        return [self.segments[Segments._fields.index(field), index] for field in fields]


class _Shared(NamedTuple):
    """A block's buffers in shared memory, and their barriers."""

    queries: Any  # a warpgroup's output leaves through its buffer too
    keys: Any  # each stage has a buffer for each slice
    values: Any
    log_totals: Any
    queries_ready: Any
    queries_free: Any
    keys_ready: Any
    values_ready: Any
    keys_free: Any
    values_free: Any
    last_values_loaded: Any


class _Softmax(NamedTuple):
    """A running softmax, over the pages so far."""

    output: Array  # not yet divided by `total`
    peak: Array
    total: Array


class _Body(NamedTuple):
    """A block's program. A step is a page; steps are counted through all of a block's segments."""

    tiling: Tiling
    group: int
    dim: int
    window: Window | None
    warpgroup: Warpgroup

    @property
    def width(self) -> int:
        """The channels of a slice."""
        return self.dim // self.tiling.slices

    @property
    def stages(self) -> int:
        """How many pages of keys, and of values, fit beside the queries."""
        available = _SHARED_BYTES // _blocks_per_processor(self.tiling, self.dim)
        queries = self.tiling.warpgroups * ROWS * self.width * 2
        return min((available - queries) // (2 * PAGE * self.dim * 2), MOST_STAGES)

    @property
    def swizzle_columns(self) -> int:
        return math.gcd(self.width, 64)

    def scratch(self) -> _Shared:
        warpgroups, slices = self.tiling.warpgroups, self.tiling.slices
        swizzled = (
            plgpu.TilingTransform((_SWIZZLE_ROWS, self.swizzle_columns)),
            plgpu.SwizzleTransform(self.swizzle_columns * 2),
        )
        pages = plgpu.SMEM(
            (self.stages * slices, PAGE, self.width), jnp.bfloat16, transforms=swizzled
        )
        ready = plgpu.Barrier(num_arrivals=slices, num_barriers=self.stages)
        free = plgpu.Barrier(num_arrivals=warpgroups, num_barriers=self.stages)
        return _Shared(
            queries=plgpu.SMEM((warpgroups, ROWS, self.width), jnp.bfloat16, transforms=swizzled),
            keys=pages,
            values=pages,
            log_totals=plgpu.SMEM((warpgroups, ROWS), jnp.float32),
            queries_ready=plgpu.Barrier(num_barriers=warpgroups),
            queries_free=plgpu.Barrier(num_arrivals=warpgroups),
            keys_ready=ready,
            values_ready=ready,
            keys_free=free,
            values_free=free,
            last_values_loaded=plgpu.Barrier(num_arrivals=slices),
        )

    def run(self, *refs: Any) -> None:
        memory = _Global(*refs[: len(_Global._fields)])
        shared = _Shared(*refs[len(_Global._fields) :])
        block = lax.axis_index("block")
        first, end = memory.bounds[block], memory.bounds[block + 1]
        is_loader = lax.axis_index("warpgroup") == self.tiling.warpgroups
        # Three warpgroups cannot all have as many registers as one needs to attend.
        shifts_registers = self.tiling.warpgroups > 1

        def load() -> None:
            if shifts_registers:
                plgpu.set_max_registers(40, action="decrease")
            steps = lax.fori_loop(first, end, partial(self._load_segment, memory, shared), 0)

            def await_readers(stage: Array, _: None) -> None:
                plgpu.barrier_wait(shared.keys_free.at[stage])
                plgpu.barrier_wait(shared.values_free.at[stage])

            lax.fori_loop(0, jnp.minimum(steps, self.stages), await_readers, None)

        def attend() -> None:
            if shifts_registers:
                plgpu.set_max_registers(232, action="increase")
            lax.fori_loop(first, end, partial(self._attend_segment, memory, shared), 0)

        lax.cond(is_loader, load, attend)

    def _load_segment(self, memory: _Global, shared: _Shared, index: Array, steps: Array) -> Array:
        row, first, end, length = memory.segment(index, "row", "first_page", "end_page", "length")

        def load_page(column: Array, step: Array) -> Array:
            page = memory.table[row, column]
            stage = lax.rem(step, self.stages)
            is_reused = step >= self.stages
            pl.when(is_reused)(lambda: plgpu.barrier_wait(shared.keys_free.at[stage]))
            self._copy_page(memory.keys, page, shared.keys, stage, shared.keys_ready.at[stage])
            pl.when(is_reused)(lambda: plgpu.barrier_wait(shared.values_free.at[stage]))
            self._load_values(memory, page, shared, stage, length - column * PAGE)
            return step + 1

        steps = lax.fori_loop(first, end, load_page, steps)
        return steps

    def _copy_page(self, pool: Any, page: Array, buffers: Any, stage: Array, ready: Any) -> None:
        slices = self.tiling.slices
        for index in range(slices):
            source = pool.at[page, :, lax.axis_index("head") * slices + index]
            plgpu.copy_gmem_to_smem(source, buffers.at[stage * slices + index], ready)

    def _load_values(
        self, memory: _Global, page: Array, shared: _Shared, stage: Array, live: Array
    ) -> None:
        """Past its `live` tokens a page holds any bits. A zero weight cannot hide a NaN."""
        slices = self.tiling.slices
        load = partial(self._copy_page, memory.values, page, shared.values, stage)

        def load_whole() -> None:
            load(shared.values_ready.at[stage])

        def load_and_clear() -> None:
            load(shared.last_values_loaded)
            plgpu.barrier_wait(shared.last_values_loaded)
            # A few columns at a time, as the loader has few registers.
            width = self.swizzle_columns
            is_live = self.warpgroup.indices(width, axis=0) < live
            for index, column in product(range(slices), range(0, self.width, width)):
                part = (stage * slices + index, slice(None), slice(column, column + width))
                shared.values[part] = jnp.where(is_live, shared.values[part], 0)
            plgpu.commit_smem()  # type: ignore[no-untyped-call]
            for _ in range(slices):
                plgpu.barrier_arrive(shared.values_ready.at[stage])

        lax.cond(live >= PAGE, load_whole, load_and_clear)

    def _attend_segment(
        self, memory: _Global, shared: _Shared, index: Array, steps: Array
    ) -> Array:
        segment = Segments(*memory.segment(index, *Segments._fields))
        head, warpgroup = lax.axis_index("head"), lax.axis_index("warpgroup")
        slices = self.tiling.slices
        own_part = warpgroup if slices == 1 else 0
        own_slice = 0 if slices == 1 else warpgroup
        first_query = (segment.tile * self.tiling.parts + own_part) * ROWS
        # The buffer's other rows hold any bits, which stay in their own rows of each product.
        buffer = shared.queries.at[warpgroup, : self.tiling.rows]

        def attend_page(column: Array, softmax: _Softmax) -> _Softmax:
            stage = lax.rem(steps + column - segment.first_page, self.stages)
            plgpu.barrier_wait(shared.keys_ready.at[stage])
            # In a fixed order, the compiler would keep every operand's address, and spill.
            order = [lax.rem(column + each, slices) for each in range(slices)]
            scores = self.warpgroup.sum_times_transposed(
                [shared.queries.at[own_part + each] for each in order],
                [shared.keys.at[stage * slices + each] for each in order],
            )
            plgpu.barrier_arrive(shared.keys_free.at[stage])
            scores = self._masked(scores, segment, column * PAGE, first_query)

            peak = jnp.maximum(softmax.peak, scores.max(axis=1))
            decay = jnp.exp2(softmax.peak - peak)
            weights = jnp.exp2(scores - _along_rows(peak, PAGE))
            total = softmax.total * decay + weights.sum(axis=1)
            output = softmax.output * _along_rows(decay, self.width)
            weights = weights.astype(jnp.bfloat16)

            plgpu.barrier_wait(shared.values_ready.at[stage])
            values = shared.values.at[stage * slices + own_slice]
            output = self.warpgroup.add_product(output, weights, values)
            plgpu.barrier_arrive(shared.values_free.at[stage])
            return _Softmax(output=output, peak=peak, total=total)

        def attend_pages() -> None:
            own = segment.tile * self.tiling.warpgroups + warpgroup
            ready = shared.queries_ready
            plgpu.copy_gmem_to_smem(
                memory.queries.at[segment.row, head, own], buffer, ready.at[warpgroup]
            )
            for each in range(slices):
                plgpu.barrier_wait(ready.at[own_part + each])
            empty = _Softmax(
                output=self.warpgroup.zeros(self.width),
                peak=self.warpgroup.per_row(UNSEEN),
                total=self.warpgroup.per_row(0),
            )
            output, peak, total = lax.fori_loop(
                segment.first_page, segment.end_page, attend_page, empty
            )
            output *= _along_rows(1 / total, self.width)
            if slices > 1:  # the other warpgroup may still be reading these queries
                plgpu.barrier_arrive(shared.queries_free)
                plgpu.barrier_wait(shared.queries_free)
            shared.queries[warpgroup] = output.astype(jnp.bfloat16)
            shared.log_totals[warpgroup] = peak + jnp.log(total) * math.log2(math.e)
            plgpu.commit_smem()  # type: ignore[no-untyped-call]
            plgpu.copy_smem_to_gmem(buffer, memory.outputs.at[index, head, warpgroup])
            plgpu.copy_smem_to_gmem(
                shared.log_totals.at[warpgroup], memory.log_totals.at[index, head, warpgroup]
            )
            plgpu.wait_smem_to_gmem(0)

        pl.when(segment.end_page > segment.first_page)(attend_pages)
        return steps + segment.end_page - segment.first_page

    def _masked(
        self, scores: Array, segment: Segments, first_key: Array, first_query: Array
    ) -> Array:
        """A query that sees none of a segment gets a finite output with no weight in `merge`."""
        window = self.window

        def mask() -> Array:
            keys = first_key + self.warpgroup.indices(PAGE, axis=1)
            queries = first_query + self.warpgroup.indices(PAGE, axis=0)
            # `n * G <= query` is `n <= query // G`, the query's token, with no division.
            if window and window.is_ring:
                # The step's token t no longer sees the ring's t + 1 oldest.
                older = keys - lax.rem(segment.start, window.tokens)
                older = jnp.where(older < 0, older + window.tokens, older)
                is_seen = older * self.group > queries
            else:
                is_seen = (keys - segment.start) * self.group <= queries
                if window:
                    is_seen &= (keys - segment.start + window.tokens) * self.group > queries
            return jnp.where(is_seen & (keys < segment.length), scores, UNSEEN)

        if window and window.is_ring:
            return mask()
        seen_by_all = jnp.minimum(segment.start + lax.div(first_query, self.group), segment.length)
        is_whole = first_key + PAGE <= seen_by_all
        if window:
            last_position = segment.start + lax.div(first_query + ROWS - 1, self.group)
            is_whole &= first_key > last_position - window.tokens
        masked: Array = lax.cond(is_whole, lambda: scores, mask)
        return masked


def _along_rows(per_row: Array, columns: int) -> Array:
    return lax.broadcast_in_dim(per_row, (ROWS, columns), [0])
