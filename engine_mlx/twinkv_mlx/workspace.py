"""The memory that steps need beside the weights and the cache, from the shapes alone.

Layers run in turn, so only the largest counts. But MLX allocates an array when it queues the work,
and frees it when the work that reads it is done, so the queue holds memory too.
"""

from collections.abc import Iterator
from typing import NamedTuple

from twinkv_common.model import layers as declared
from twinkv_common.model.sharding import Sharding
from twinkv_common.model.sizing import Limits
from twinkv_common.model.spec import ModelSpec

from . import dispatch
from .device import POOL_BYTES
from .layers import indexer, query_tiles, tiled_attention

_FLOAT32 = 4
_QUEUED_TASKS = 11  # MLX waits once over ten are under way.
# On Metal a task ends once it has touched 50 Mi values, of which up to about two thirds are new.
_METAL_TASK_VALUES = (50 << 20) * 2 // 3
_SAMPLER_ARRAYS = 8  # of the logits' size: the penalised, the sorted, the noise and so on


class _Stage(NamedTuple):
    """What one part of a step takes, in bytes."""

    live: int  # the arrays that it needs at once
    largest: int  # of those


def metal_workspace(spec: ModelSpec, limits: Limits) -> int:
    """What each rank on a Mac reserves, with the pool."""
    return workspace_bytes(spec, limits, metal=True) + POOL_BYTES


def workspace_bytes(spec: ModelSpec, limits: Limits, *, metal: bool) -> int:
    """Enough for the largest step: a whole chunk, and a draft to check in every other lane."""
    local = Sharding(spec, limits.tp_size).local
    checked = limits.lanes * (1 + limits.draft)
    tokens = limits.chunk + checked
    logits = checked * spec.vocab * _FLOAT32
    stages = [_Stage(_SAMPLER_ARRAYS * logits, logits)]
    stages += _layer_stages(local, limits, tokens, metal)
    lasting = list(_lasting(local, limits, tokens))
    task = max(stage.largest for stage in stages + lasting)
    if metal:
        task = max(task, _METAL_TASK_VALUES * limits.itemsize)
    live = sum(each.live for each in lasting) + max(stage.live for stage in stages)
    step = live + _QUEUED_TASKS * task
    # A step is tentative, so each lane's next state stands beside its present one.
    next_states = limits.lanes * local.checkpoint_bytes(limits.itemsize)
    return next_states + max(step, _copied_kv_bytes(local, limits))


def _copied_kv_bytes(spec: ModelSpec, limits: Limits) -> int:
    """A block grows or shrinks one layer at a time, beside that layer's old arrays."""
    per_token = [
        sum(state.nbytes(limits.itemsize) for state in layer.states.values() if state.per_token)
        for layer in set(spec.all_layers)
    ]
    return limits.ctx * max(per_token)


def _lasting(spec: ModelSpec, limits: Limits, tokens: int) -> Iterator[_Stage]:
    """What stands beside whichever layer is running."""
    # The embeddings, the residual stream, its norm and a block's output.
    vectors = tokens * spec.width * limits.itemsize
    yield _Stage(4 * vectors, vectors)
    if spec.hyper_head:
        # The streams before and after a part. In float32, they are also read, added to and merged.
        streams = tokens * spec.hyper_head.streams * spec.width
        yield _Stage(streams * (2 * limits.itemsize + 3 * _FLOAT32), streams * _FLOAT32)
    if spec.layer_embeddings:
        inputs = tokens * spec.layer_embeddings.layers * spec.layer_embeddings.size
        yield _Stage(inputs * limits.itemsize, inputs * limits.itemsize)
    mixers = [layer.mixer for layer in spec.layers]
    for mixer in {each for each in mixers if isinstance(each, declared.Attention)}:
        if mixer.window and mixer.kv_layer is not None:
            # The window that these layers reuse, joined to the step's tokens.
            keys = (limits.lanes * mixer.window + tokens) * mixer.kv_heads * mixer.head_dim
            yield _Stage(2 * keys * limits.itemsize, keys * limits.itemsize)


def _layer_stages(spec: ModelSpec, limits: Limits, tokens: int, metal: bool) -> Iterator[_Stage]:
    for layer in set(spec.all_layers):
        if isinstance(layer.mixer, declared.Attention):
            yield _attention(layer.mixer, limits, tokens, metal)
        elif isinstance(layer.mixer, declared.CompressedAttention):
            yield _compressed_attention(layer.mixer, limits, tokens)
        else:
            yield _gated_delta(layer.mixer, limits, tokens)
        yield _feed_forward(layer.feed_forward, tokens * limits.itemsize)


def _attention(spec: declared.Attention, limits: Limits, tokens: int, metal: bool) -> _Stage:
    """Any conversation may be a fork, so the whole context has a tile even where Metal can fuse."""
    queries = tokens * spec.heads * spec.head_dim
    kv_per_token = 2 * spec.kv_heads * spec.head_dim
    # The queries, their gate and their scaled copy; the keys and values, joined; the outputs.
    projections = (3 * queries + 2 * tokens * kv_per_token) * limits.itemsize
    outputs = 2 * queries * _FLOAT32
    if spec.window:
        context = spec.window + limits.chunk
        scores = spec.heads * limits.chunk
        if metal and _fuses_chunks(spec, limits):
            scores = 2 * limits.chunk  # for the mask, which is made of 32-bit distances
        # The lanes that check drafts attend in one call.
        checks = (spec.window + limits.draft) * spec.heads * (tokens - limits.chunk)
        tile = max(context * max(scores, kv_per_token), checks)
    else:
        per_token = max(spec.heads * limits.chunk, kv_per_token)
        tile = min(limits.ctx * per_token, tiled_attention.TILE_VALUES)
    tile_bytes = tile * limits.itemsize
    return _Stage(projections + outputs + 2 * tile_bytes, max(tile_bytes, queries * _FLOAT32))


def _fuses_chunks(spec: declared.Attention, limits: Limits) -> bool:
    """Whether Metal's kernel serves a chunk without being forced to."""
    gqa_factor = spec.heads // spec.kv_heads
    has_kernel = dispatch.has_fused_attention(
        limits.chunk, spec.head_dim, gqa_factor, limits.itemsize
    )
    return has_kernel and not dispatch.must_force_fused(limits.chunk, spec.head_dim)


def _compressed_attention(
    spec: declared.CompressedAttention, limits: Limits, tokens: int
) -> _Stage:
    # The queries last until the last tile. The tiles' outputs are joined, and then rotated back.
    queries = tokens * spec.heads * spec.head_dim * limits.itemsize
    # The values and the gates: as they are projected, after the open group, and by group.
    terms = sum(tokens * each.channels * _FLOAT32 for each in spec.compressors)
    most_queries = max(query_tiles.MOST_QUERIES, tokens - limits.chunk)
    per_query = query_tiles.values_per_query(spec, limits.ctx)
    # A tile has at least one query of each lane.
    most_values = max(tiled_attention.TILE_VALUES, limits.lanes * per_query)
    tile = min(most_queries * per_query, most_values) * limits.itemsize
    rows = limits.ctx // spec.rate if spec.rate else 0
    index_queries = 0
    products = 0
    if spec.indexer:
        index_queries = tokens * spec.indexer.heads * spec.indexer.head_dim * limits.itemsize
        products = min(most_queries * spec.indexer.heads * rows, indexer.most_products()) * _FLOAT32
    # A tile's scores or chosen rows are held in parts, joined, and masked.
    live = 3 * queries + 6 * terms + index_queries + max(3 * tile, tile + 2 * products)
    return _Stage(live, max(queries, terms, index_queries, tile, products))


def _gated_delta(spec: declared.GatedDelta, limits: Limits, tokens: int) -> _Stage:
    # The convolution's input, that joined to the earlier inputs, and its output before and after
    # the activation. Then the recurrence's output, its norm and its gate.
    convolved = tokens * spec.conv_width * limits.itemsize
    output = tokens * spec.value_heads * spec.value_dim * _FLOAT32
    matrices = limits.lanes * spec.states["matrix"].nbytes(limits.itemsize)
    return _Stage(4 * convolved + 3 * output + 2 * matrices, max(convolved, output, matrices))


def _feed_forward(spec: declared.FeedForward, bytes_per_channel: int) -> _Stage:
    if isinstance(spec, declared.MlpAndExperts):
        mlp = _feed_forward(spec.mlp, bytes_per_channel)
        experts = _feed_forward(spec.experts, bytes_per_channel)
        return _Stage(mlp.live + experts.live, max(mlp.largest, experts.largest))
    if isinstance(spec, declared.Mlp):
        units = spec.units * bytes_per_channel
        return _Stage(3 * units, units)
    # Each token is copied for each of its experts, and so is its output, twice.
    units = spec.active * spec.units * bytes_per_channel
    copies = spec.active * spec.width * bytes_per_channel
    shared = _feed_forward(spec.shared, bytes_per_channel) if spec.shared else _Stage(0, 0)
    return _Stage(3 * units + 3 * copies + shared.live, max(units, copies, shared.largest))
