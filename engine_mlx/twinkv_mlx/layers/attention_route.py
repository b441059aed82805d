"""How one row's attention over the whole context is computed."""

from enum import Enum, auto

from twinkv_common.model import layers as declared
from twinkv_common.model.apple_chips import AppleChip

from .. import dispatch
from .tiled_attention import tile_tokens

# macOS ends a kernel that runs too long. A forced one is reported to be ended at twice this size.
_MOST_FORCED_SCORES = 1 << 31
# MLX's plain products read KV once for each query head, and a tile reads it once for them all.
_LONG_CONTEXT = 2048


class Route(Enum):
    FUSED = auto()  # MLX's kernel, which writes no scores
    FORCED = auto()  # the same, where MLX has to be told to use it
    UNFUSED = auto()  # MLX's plain products, over no more scores than a tile has
    TILED = auto()


def route_of(
    spec: declared.Attention,
    queries: int,
    context: int,
    blocks: int,
    itemsize: int,
    chip: AppleChip | None,
) -> Route:
    """`context` counts the queries' own tokens. With no chip, the device is the CPU."""
    if spec.kv_group or blocks > 1:
        return Route.TILED
    gqa_factor = spec.heads // spec.kv_heads
    if chip and not dispatch.has_vector_kernel(spec.head_dim) and context > _LONG_CONTEXT:
        return Route.TILED
    is_small = context <= tile_tokens(spec, queries, itemsize)
    unfused = Route.UNFUSED if is_small else Route.TILED
    if not chip or not dispatch.has_fused_attention(queries, spec.head_dim, gqa_factor, itemsize):
        return unfused
    if not dispatch.must_force_fused(queries, spec.head_dim):
        return Route.FUSED
    if dispatch.has_matrix_kernel(queries, spec.head_dim, chip):
        return Route.FORCED
    if is_small or spec.heads * queries * context > _MOST_FORCED_SCORES:
        return unfused
    return Route.FORCED
