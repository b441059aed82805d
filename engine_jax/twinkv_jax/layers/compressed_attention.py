"""DeepSeek V4's attention, over a ring of recent tokens and compressed rows in the page pool.

As with a sliding window, only `commit` writes to the ring. A compressor's checkpoint state waits
for it only in a tentative pass, since a chunk's projections would be large to keep.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from twinkv_common.model.layers import CompressedAttention, Compressor

from ..cache.compressed_rows import CompressedRows
from ..cache.pool import LayerState, from_bits, to_bits
from ..kernels import Kernels
from ..kernels.xla.compressed_attention import compressed_attention
from ..kernels.xla.indexer import IndexQueries, choose_rows
from ..kernels.xla.tiling import CPU_TILING, GPU_TILING
from ..weights.packed import Tensors
from . import compressor
from .batch import Batch, join_tokens, split_tokens
from .linear import linear
from .norm import apply_norm, rms_norm


class Pending(NamedTuple):
    vectors: Array  # [B, T, head_dim], the step's own, as the ring stores them
    compressors: dict[str, compressor.Pending]  # by label; empty unless the pass is tentative


class _Projected(NamedTuple):
    """The products with the layer's input, each as `[B, T, outputs]`."""

    queries: Array
    vectors: Array
    compressors: dict[str, Array]  # by label
    index_queries: Array | None = None
    index_weights: Array | None = None


def forward(
    spec: CompressedAttention,
    kernels: Kernels,
    weights: Tensors,
    state: LayerState,
    x: Array,
    batches: list[Batch],
    tentative: tuple[bool, ...],
) -> tuple[Array, LayerState, list[Pending]]:
    all_projected = _by_batch(_project(spec, kernels, weights, x), batches)
    # Every write comes before any read, or XLA would copy the pools to keep them apart.
    all_compressed = []
    for projected, batch in zip(all_projected, batches, strict=True):
        compressed = {}
        for each in spec.compressors:
            products = projected.compressors[each.label]
            compressed[each.label] = compressor.compress(
                each, spec.rope, weights, state, products, batch
            )
            state = compressor.write_slices(each, state, compressed[each.label], batch)
        all_compressed.append(compressed)

    outputs = []
    all_pending = []
    for projected, compressed, batch, is_tentative in zip(
        all_projected, all_compressed, batches, tentative, strict=True
    ):
        pending = Pending(_own_vectors(spec, weights, state, projected, batch), compressed)
        outputs.append(_attend(spec, kernels, weights, state, projected, pending, batch))
        if not is_tentative:
            state = _commit_compressors(spec, state, pending, batch)
            pending = pending._replace(compressors={})
        all_pending.append(pending)
    return _project_output(spec, kernels, weights, join_tokens(outputs)), state, all_pending


def commit(
    spec: CompressedAttention, kernels: Kernels, state: LayerState, pending: Pending, batch: Batch
) -> LayerState:
    """Advance each lane over its real tokens."""
    ring = batch.write_ring(state["window"], pending.vectors)
    return _commit_compressors(spec, state | {"window": ring}, pending, batch)


def _commit_compressors(
    spec: CompressedAttention, state: LayerState, pending: Pending, batch: Batch
) -> LayerState:
    for each in spec.compressors:
        if each.label in pending.compressors:
            state = compressor.commit(each, state, pending.compressors[each.label], batch)
    return state


def _project(spec: CompressedAttention, kernels: Kernels, weights: Tensors, x: Array) -> _Projected:
    low_rank = linear(kernels, weights, f"{spec.name}.q_a_proj", x)
    low_rank = apply_norm(spec.q_a_norm, weights, low_rank)
    projected = _Projected(
        queries=linear(kernels, weights, f"{spec.name}.q_b_proj", low_rank),
        vectors=linear(kernels, weights, f"{spec.name}.kv_proj", x),
        compressors={
            each.label: compressor.project(each, kernels, weights, x) for each in spec.compressors
        },
    )
    if not spec.indexer:
        return projected
    return projected._replace(
        index_queries=linear(kernels, weights, f"{spec.indexer_name}.q_b_proj", low_rank),
        index_weights=linear(kernels, weights, f"{spec.indexer_name}.scorer.weights_proj", x),
    )


def _by_batch(joined: _Projected, batches: Sequence[Batch]) -> list[_Projected]:
    products, structure = jax.tree.flatten(joined)
    parts = [split_tokens(product, batches) for product in products]
    return [jax.tree.unflatten(structure, each) for each in zip(*parts, strict=True)]


def _own_vectors(
    spec: CompressedAttention,
    weights: Tensors,
    state: LayerState,
    projected: _Projected,
    batch: Batch,
) -> Array:
    """They are rounded before use, so that a result does not depend on where chunks end."""
    normed = apply_norm(spec.kv_norm, weights, projected.vectors)
    return to_bits(batch.rotation(spec.rope).rotate(normed[:, :, None])[:, :, 0], state["window"])


def _attend(
    spec: CompressedAttention,
    kernels: Kernels,
    weights: Tensors,
    state: LayerState,
    projected: _Projected,
    pending: Pending,
    batch: Batch,
) -> Array:
    """`[B, T, heads * head_dim]`, rotated back."""
    rotation = batch.rotation(spec.rope)
    tiling = CPU_TILING if kernels.cpu else GPU_TILING

    def heads_of(product: Array, head_dim: int) -> Array:
        return product.reshape(*batch.tokens.shape, -1, head_dim)

    def rows_of(each: Compressor) -> CompressedRows:
        return compressor.rows_of(each, state, pending.compressors[each.label], batch)

    chosen = None
    if spec.indexer and spec.index_compressor:
        assert projected.index_queries is not None and projected.index_weights is not None
        queries = IndexQueries(
            heads=rotation.rotate(heads_of(projected.index_queries, spec.indexer.head_dim)),
            head_weights=projected.index_weights * spec.indexer.scale,
            positions=batch.positions,
        )
        keys = rows_of(spec.index_compressor)
        chosen = choose_rows(
            queries, keys, top_k=spec.indexer.top_k, tiling=tiling, sharded=kernels.sharded
        )

    oldest_first = (batch.starts[:, None] + jnp.arange(spec.window)) % spec.window
    ring = state["window"].at[batch.lanes[:, None], oldest_first].get(mode="clip")
    output = compressed_attention(
        rotation.rotate(rms_norm(heads_of(projected.queries, spec.head_dim), 1.0, spec.eps)),
        from_bits(jnp.concatenate([ring, pending.vectors], 1)),
        batch.positions,
        weights[f"{spec.name}.sinks"],
        rows=rows_of(spec.compressor) if spec.compressor else None,
        chosen=chosen,
        tiling=tiling,
    )
    return replace(rotation, sin=-rotation.sin).rotate(output).reshape(projected.queries.shape)


def _project_output(
    spec: CompressedAttention, kernels: Kernels, weights: Tensors, attended: Array
) -> Array:
    parts, structure = jax.tree.flatten(weights[f"{spec.name}.o_a_proj.weight"])
    by_group = zip(*(jnp.split(part, spec.output_groups) for part in parts), strict=True)
    products = [
        kernels.matmul(heads, jax.tree.unflatten(structure, matrix))
        for heads, matrix in zip(jnp.split(attended, spec.output_groups, -1), by_group, strict=True)
    ]
    return linear(kernels, weights, f"{spec.name}.o_b_proj", jnp.concatenate(products, -1))
