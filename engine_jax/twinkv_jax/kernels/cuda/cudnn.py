"""cuDNN's fused attention over one block of pages, which writes no scores to memory."""

import logging
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from twinkv_common.model.layers import Attention
from twinkv_common.model.spec import ModelSpec

from ..xla import attention as xla

log = logging.getLogger("twinkv")

FEWEST_QUERIES = 16  # the scores of fewer queries are smaller than the keys, so fusing gains little


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


def head_shapes(spec: ModelSpec) -> set[HeadShape]:
    """Those of the layers that attend over pages."""
    mixers = [layer.mixer for layer in spec.all_layers]
    return {
        HeadShape(heads=mixer.heads, kv_heads=mixer.kv_heads, head_dim=mixer.head_dim)
        for mixer in mixers
        if isinstance(mixer, Attention) and not mixer.window
    }


def attend(queries: Array, keys: Array, values: Array, seen: Array) -> tuple[Array, Array]:
    """As `xla.attend`."""
    # `jax.nn` wraps this, but rounds the log of the total to bfloat16, too coarse to merge by.
    from jax._src.cudnn.fused_attention_stablehlo import dot_product_attention

    rows, count, heads, group, dim = queries.shape
    # cuDNN mishandles a query that sees nothing. So it is shown everything, and then discarded.
    sees_nothing = ~seen.any(-1, keepdims=True)
    output, log_total = dot_product_attention(
        queries.reshape(rows, count, heads * group, dim),
        keys,
        values,
        mask=(seen | sees_nothing)[:, None],
        return_residual=True,
    )
    discarded = sees_nothing[..., None, None]
    output = jnp.where(discarded, 0, output.reshape(queries.shape))
    log_total = jnp.where(discarded, xla.UNSEEN, log_total.mT.reshape(rows, count, heads, group, 1))
    return output, log_total


def works(shape: HeadShape, block: int) -> bool:
    """Support depends on the card, cuDNN and the head size, so it is tried against plain XLA."""
    try:
        agrees = _agrees_with_xla(shape, block)
    except Exception as error:  # JAX, XLA and cuDNN each refuse in their own way
        first_line = str(error).partition("\n")[0]
        log.info("attention is blockwise (%s)", first_line[:120])
        return False
    if agrees:
        log.info("attention is fused by cuDNN")
    else:
        log.info("attention is blockwise, as cuDNN's result differs")
    return agrees


def _agrees_with_xla(shape: HeadShape, block: int) -> bool:
    def random(seed: int, *sizes: int) -> Array:
        return jax.random.normal(jax.random.key(seed), (1, *sizes, shape.head_dim), jnp.bfloat16)

    queries = random(0, FEWEST_QUERIES, shape.kv_heads, shape.heads // shape.kv_heads)
    queries = xla.scale_queries(queries, jnp.bfloat16)
    keys = random(1, block, shape.kv_heads)
    values = random(2, block, shape.kv_heads)
    # The first query sees nothing, as happens in a block that lies ahead of it.
    seen = jnp.tri(FEWEST_QUERIES, block, -1, dtype=bool)[None]

    output, log_total = jax.jit(attend)(queries, keys, values, seen)
    expected_output, expected_log_total = jax.jit(xla.attend)(queries, keys, values, seen)
    return bool(
        jnp.allclose(output[:, 1:], expected_output[:, 1:], atol=0.05)
        and jnp.allclose(log_total[:, 1:], expected_log_total[:, 1:], atol=0.02)
        and jnp.isfinite(output).all()
        and (log_total[:, 0] < xla.UNSEEN / 2).all()
    )
