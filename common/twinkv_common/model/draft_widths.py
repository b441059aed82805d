"""How wide a draft check may be on a device. Its width is the draft's depth, plus one."""

from .layers import Attention
from .spec import ModelSpec

HEAD_DRAFT_TOKENS = 3
_NGRAM_DRAFT_TOKENS = 7

# JAX compiles each width, which is slow on CUDA, where padding is nearly free in a few rows and
# Hopper's kernels serve up to 8 tokens. Metal compiles none, and pays for every token.
_WIDTHS = {"cpu": (4, 8, 16), "cuda": (4, 8), "metal": (2, 3, 4, 6, 8)}
# In all the rows of a check that is wider than the narrowest.
MOST_CHECKED_TOKENS = {"cpu": 16, "cuda": 32, "metal": 32}
# Metal's fused attention for decoding takes so many tokens of a row at most, and so many tokens
# times the GQA factor.
METAL_DECODE_TOKENS = 8
_METAL_DECODE_QUERIES = 32


def draft_tokens(spec: ModelSpec) -> int:
    """The depth of a draft from a source that is asked for by name."""
    return HEAD_DRAFT_TOKENS if spec.mtp else _NGRAM_DRAFT_TOKENS


def widest_fused_check(gqa_factor: int) -> int:
    """The most tokens of one row that Metal decodes with fused attention."""
    return min(METAL_DECODE_TOKENS, _METAL_DECODE_QUERIES // gqa_factor)


def check_widths(spec: ModelSpec, device_kind: str, by_cost: bool) -> tuple[int, ...]:
    """From the narrowest. The spec is one rank's."""
    widths = {1 + draft_tokens(spec)}
    if by_cost:
        widths.update(_WIDTHS[device_kind])
    if device_kind == "metal":
        widest = max(widest_fused_check(_gqa_factor(spec)), 2)
        widths = {min(width, widest) for width in widths}
    return tuple(sorted(widths))


def _gqa_factor(spec: ModelSpec) -> int:
    mixers = [layer.mixer for layer in spec.all_layers]
    factors = [mixer.heads // mixer.kv_heads for mixer in mixers if isinstance(mixer, Attention)]
    return max(factors, default=1)
