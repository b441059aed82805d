"""The gated delta rule over many tokens, in chunks of 64.

One kernel solves all chunks at once, as far as that needs no state. Another then carries each
head's state across them, in float32 registers. Products add up in float32. Their operands are
rounded to float16: where a chunk repeats a key its updates cancel, and bfloat16 is then 2% off.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from twinkv_common.model.layers import GatedDelta
from twinkv_common.model.spec import ModelSpec

from ..xla import delta as xla_delta
from ..xla.delta import DeltaInputs
from .delta_layouts import COMPILER_PARAMS, HEAD, HeadRegisters, head_slice, trial_layers
from .mosaic import Comparison, interpreter
from .warpgroup import ROWS

_CHUNK = ROWS
_FEWEST_TOKENS = 9  # fewer are a decode step or a draft check
_STAGES = 3  # chunks in shared memory at once

# The rule is linear in the values and the state. Scaled by this, they may reach a million in
# float16, and what underflows is far below the epsilon of the norm that follows.
_SCALE = 2.0**-4

_WHOLE = plgpu.Layout.WGMMA
_PER_ROW = _WHOLE.reduce(1)
_PER_COLUMN = _WHOLE.reduce(0)


class _Chunk(NamedTuple):
    """All that it takes to cross a chunk of C tokens: in global memory, or one head's in shared."""

    q: Any  # [C, K]
    k: Any  # [C, K]
    v: Any  # [C, V]
    from_start: Any  # [C], the log of the decay through each token
    transform: Any  # [C, C], from the values less what the state recalls, to the tokens' updates
    scores: Any  # [C, C], how much of each update each query reads


def serves(inputs: DeltaInputs) -> bool:
    _, count, _, value_dim = inputs.v.shape
    return inputs.k.shape[-1] == value_dim == HEAD and count >= _FEWEST_TOKENS


def delta_rule(inputs: DeltaInputs, state: Array, *, interpret: bool) -> tuple[Array, Array]:
    """The gated delta rule from `state [B,H,K,V]`: the outputs `[B,T,H,V]`, and the new state."""
    rows, count, heads, _ = inputs.v.shape

    def padded(x: Array) -> Array:
        return jnp.pad(x.reshape(rows, count, -1), ((0, 0), (0, -count % _CHUNK), (0, 0)))

    q, k, v = (padded(_rounded(x)) for x in (inputs.q, inputs.k, inputs.v * _SCALE))
    log_decay, beta = (
        padded(x).mT.reshape(rows, heads, -1, _CHUNK) for x in (inputs.log_decay, inputs.beta)
    )
    from_start = log_decay.cumsum(-1)
    group = heads // inputs.k.shape[2]
    registers = HeadRegisters(interpret)
    squares = _like((*beta.shape, _CHUNK), jnp.float16)
    solve = plgpu.kernel(
        partial(_solve_chunk, registers, group),
        out_type=(squares, squares),
        scratch_types={
            "queries": _tiles(_CHUNK, HEAD),
            "keys": _tiles(_CHUNK, HEAD),
            "operands": _tiles(2, _CHUNK, _CHUNK),
            "results": _tiles(2, _CHUNK, _CHUNK),
            "loaded": plgpu.Barrier(num_arrivals=2),
        },
        grid=beta.shape[:3],
        grid_names=("row", "head", "chunk"),
        compiler_params=COMPILER_PARAMS,
        interpret=interpreter(interpret),
    )
    cross = plgpu.kernel(
        partial(_cross_chunks, registers, group),
        out_type=(_like(v.shape, jnp.bfloat16), _like(state.shape, state.dtype)),
        scratch_types={
            "stages": _Chunk(
                q=_tiles(_STAGES, _CHUNK, HEAD),
                k=_tiles(_STAGES, _CHUNK, HEAD),
                v=_tiles(_STAGES, _CHUNK, ROWS),
                from_start=plgpu.SMEM((_STAGES, _CHUNK), jnp.float32),
                transform=_tiles(_STAGES, _CHUNK, _CHUNK),
                scores=_tiles(_STAGES, _CHUNK, _CHUNK),
            ),
            "result": _tiles(_CHUNK, ROWS, dtype=jnp.bfloat16),
            "loaded": plgpu.Barrier(num_arrivals=len(_Chunk._fields), num_barriers=_STAGES),
        },
        grid=(rows, heads, HEAD // ROWS),
        grid_names=("row", "head", "part"),
        compiler_params=COMPILER_PARAMS,
        interpret=interpreter(interpret),
    )
    with jax.named_scope("delta_chunks"):
        transform, scores = solve(q, k, from_start, beta)
        outputs, state = cross(q, k, v, from_start, transform, scores, state.mT * _SCALE)
    outputs = outputs[:, :count].reshape(inputs.v.shape).astype(jnp.float32)
    return outputs / _SCALE, state.mT / _SCALE


def _rounded(x: Array) -> Array:
    return x.astype(jnp.float16)


def _like(shape: tuple[int, ...], dtype: Any) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)  # type: ignore[no-untyped-call]


def _tiles(*shape: int, dtype: Any = jnp.float16) -> Any:
    """Shared memory for 16-bit matrices, laid out as WGMMA reads them."""
    transforms = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def _solve_chunk(
    registers: HeadRegisters,
    group: int,
    *refs: Any,
    queries: Any,
    keys: Any,
    operands: Any,
    results: Any,
    loaded: Any,
) -> None:
    """A block finds `transform` and `scores` for one chunk of one head."""
    q, k, from_start, beta, transform, scores = refs
    row, head, chunk = map(lax.axis_index, ("row", "head", "chunk"))
    tokens = pl.ds(chunk * _CHUNK, _CHUNK)
    channels = head_slice(lax.div(head, group))
    plgpu.copy_gmem_to_smem(q.at[row, tokens, channels], queries, loaded)
    plgpu.copy_gmem_to_smem(k.at[row, tokens, channels], keys, loaded)

    def along(axis: int, gate: Any) -> Any:
        vector = registers.load(gate.at[row, head, chunk], (_PER_ROW, _PER_COLUMN)[axis])
        return registers.spread(vector, (_CHUNK, _CHUNK), axis=axis, layout=_WHOLE)

    is_causal = registers.indices(_CHUNK, 0) >= registers.indices(_CHUNK, 1)
    between = jnp.exp(jnp.where(is_causal, along(0, from_start) - along(1, from_start), -jnp.inf))
    plgpu.barrier_wait(loaded)
    results[0] = (registers.times_transposed(queries, keys) * between).astype(results.dtype)
    # Each token's update depends on those before it in its chunk: a unit triangular system.
    triangle = registers.times_transposed(keys, keys) * between * along(0, beta)
    inverse = _invert(registers, triangle, operands)
    results[1] = (inverse * along(1, beta)).astype(results.dtype)
    plgpu.commit_smem()  # type: ignore[no-untyped-call]
    plgpu.copy_smem_to_gmem(results.at[0], scores.at[row, head, chunk])
    plgpu.copy_smem_to_gmem(results.at[1], transform.at[row, head, chunk])
    plgpu.wait_smem_to_gmem(0)


def _invert(registers: HeadRegisters, triangle: Array, operands: Any) -> Array:
    """As `xla.delta.invert_unit_lower`. `operands` is room for two matrices."""
    # Two tokens first share a block when its size passes the highest bit in which they differ.
    apart = registers.indices(_CHUNK, 0) ^ registers.indices(_CHUNK, 1)
    zeros = registers.zeros(_CHUNK)
    inverse = jnp.where(apart == 0, zeros + 1, jnp.where(apart == 1, -triangle, zeros))
    operands[0] = triangle.astype(operands.dtype)
    size = 2
    while size < _CHUNK:
        rounded = inverse.astype(operands.dtype)
        operands[1] = rounded
        plgpu.commit_smem()  # type: ignore[no-untyped-call]
        product = registers.multiply(zeros, rounded, operands.at[0])
        corners = jnp.where((apart >= size) & (apart < 2 * size), -product, zeros)
        inverse = registers.multiply(inverse, corners.astype(operands.dtype), operands.at[1])
        size *= 2
    return inverse


def _cross_chunks(
    registers: HeadRegisters, group: int, *refs: Any, stages: _Chunk, result: Any, loaded: Any
) -> None:
    """A block carries 64 of a head's values through every chunk.

    It works on the transposes of the state and the updates. That makes them WGMMA's left operands,
    which may stay in registers.
    """
    chunks = _Chunk(*refs[:6])
    initial, outputs, final = refs[6:]
    row, head, part = map(lax.axis_index, ("row", "head", "part"))
    chunk_count = chunks.from_start.shape[2]
    key_channels = head_slice(lax.div(head, group))
    value_channels = pl.ds(head * HEAD + part * ROWS, ROWS)

    def fetch(index: Any, slot: Any) -> None:
        tokens = pl.ds(index * _CHUNK, _CHUNK)
        sources = _Chunk(
            q=chunks.q.at[row, tokens, key_channels],
            k=chunks.k.at[row, tokens, key_channels],
            v=chunks.v.at[row, tokens, value_channels],
            from_start=chunks.from_start.at[row, head, index],
            transform=chunks.transform.at[row, head, index],
            scores=chunks.scores.at[row, head, index],
        )
        for source, stage in zip(sources, stages, strict=True):
            plgpu.copy_gmem_to_smem(source, stage.at[slot], loaded.at[slot])

    def cross(index: Array, state: Array) -> Array:
        slot = lax.rem(index, _STAGES)
        plgpu.barrier_wait(loaded.at[slot])
        from_start = registers.load(stages.from_start.at[slot], _PER_COLUMN)
        overall = stages.from_start[slot, _CHUNK - 1]
        chunk = _Chunk(*(stage.at[slot] for stage in stages))
        output, state = _cross_chunk(registers, chunk, from_start, overall, state)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        registers.store_transposed(result, output.astype(result.dtype))
        # The commit also orders this chunk's reads before the next fetch.
        plgpu.commit_smem()  # type: ignore[no-untyped-call]
        tokens = pl.ds(index * _CHUNK, _CHUNK)
        plgpu.copy_smem_to_gmem(result, outputs.at[row, tokens, value_channels])
        pl.when(index + _STAGES < chunk_count)(partial(fetch, index + _STAGES, slot))
        return state

    for index in range(min(_STAGES, chunk_count)):
        fetch(index, index)
    own = (row, head, pl.ds(part * ROWS, ROWS))
    final[own] = lax.fori_loop(0, chunk_count, cross, registers.load(initial.at[own], _WHOLE))
    plgpu.wait_smem_to_gmem(0)


def _cross_chunk(
    registers: HeadRegisters, chunk: _Chunk, from_start: Array, overall: Array, state: Array
) -> tuple[Array, Array]:
    """The outputs `[V, C]`, and `state [V, K]` at the chunk's end."""

    def per_token(vector: Array) -> Any:
        return registers.spread(vector, (ROWS, _CHUNK), axis=1, layout=_WHOLE)

    by_transposed = partial(registers.multiply, transpose_right=True)
    zeros = registers.zeros(_CHUNK)
    decayed = per_token(jnp.exp(from_start))
    rounded_state = _rounded(state)
    recalled = by_transposed(zeros, rounded_state, chunk.k) * decayed
    from_state = by_transposed(zeros, rounded_state, chunk.q) * decayed
    fresh = by_transposed(zeros, chunk.v, chunk.transform, transpose_left=True)
    updates = by_transposed(fresh, _rounded(-recalled), chunk.transform)
    outputs = by_transposed(from_state, _rounded(updates), chunk.scores)
    at_end = _rounded(updates * per_token(jnp.exp(overall - from_start)))
    return outputs, registers.multiply(state * jnp.exp(overall), at_end, chunk.k)


def trial(spec: ModelSpec, dtype: str, *, interpret: bool) -> list[Comparison]:
    """Over more chunks than there are stages. A float32 model keeps XLA's float32 products."""
    if dtype != "bfloat16":
        return []
    return [each for layer in trial_layers(spec) for each in _compare(layer, interpret)]


def _compare(spec: GatedDelta, interpret: bool) -> list[Comparison]:
    rng = np.random.default_rng(0)
    count = (_STAGES + 1) * _CHUNK
    per_head = (1, count, spec.value_heads)
    # Keys that have much in common make the inverse of the triangle matter.
    q, k = rng.standard_normal((2, 1, count, spec.key_heads, HEAD)) + 0.5
    arrays = (
        q / np.linalg.norm(q, axis=-1, keepdims=True),
        k / np.linalg.norm(k, axis=-1, keepdims=True),
        rng.standard_normal((*per_head, HEAD)),
        -0.01 * rng.random(per_head),
        rng.random(per_head),
    )
    inputs = DeltaInputs(*(jnp.asarray(each, jnp.float32) for each in arrays))
    state = rng.standard_normal((1, spec.value_heads, HEAD, HEAD), np.float32)
    ours = jax.jit(partial(delta_rule, interpret=interpret))(inputs, state)
    expected = jax.jit(xla_delta.delta_rule)(inputs, state)
    return [
        Comparison(result, reference, 0.01 * float(np.abs(reference).max()))
        for result, reference in zip(ours, expected, strict=True)
    ]
