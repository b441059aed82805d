"""How many requests are computed together when `--parallel` does not say."""

from collections.abc import Callable

from ..errors import StartupError
from .sizing import AMPLE_CONTEXT, Device, Limits

FEWEST_LANES = 4
MOST_LANES = 32


def default_lanes(device: Device, limits_with: Callable[[int], Limits]) -> int:
    """More rows cost a CUDA step little time, but each lane's state takes memory from the cache.

    So CUDA gets the most lanes that leave an ample cache, or that take nothing from it.
    """
    if device.kind != "cuda":
        return FEWEST_LANES
    fewest = limits_with(FEWEST_LANES)
    # A request also needs two checkpoints, which wide windows make as large as a short context.
    needed = min(fewest.cache_tokens, AMPLE_CONTEXT + 2 * fewest.checkpoint_tokens)
    lanes = MOST_LANES
    while lanes > FEWEST_LANES and _cache_tokens(limits_with, lanes) < needed:
        lanes //= 2
    return lanes


def _cache_tokens(limits_with: Callable[[int], Limits], lanes: int) -> int:
    try:
        return limits_with(lanes).cache_tokens
    except StartupError:  # so many lanes do not fit
        return 0
