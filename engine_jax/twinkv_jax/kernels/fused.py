"""cuDNN's fused attention over one block of pages, which writes no scores to memory."""

import logging

import jax
import jax.numpy as jnp
from jax import Array

from twinkv_common.model.spec import ModelSpec

from . import xla

log = logging.getLogger("twinkv")

FEWEST_QUERIES = 16  # the scores of fewer are smaller than the keys


def attend(queries: Array, keys: Array, values: Array, seen: Array) -> tuple[Array, Array]:
    """As `xla.attend`."""
    # `jax.nn` wraps this, but rounds the log of the total to bfloat16, too coarse to merge by.
    from jax._src.cudnn.fused_attention_stablehlo import dot_product_attention

    rows, count, heads, group, dim = queries.shape
    # cuDNN mishandles a query that sees nothing. So it is shown everything, and then discarded.
    blind = ~seen.any(-1, keepdims=True)
    output, log_total = dot_product_attention(
        queries.reshape(rows, count, heads * group, dim),
        keys,
        values,
        mask=seen[:, None] | blind[:, None],
        return_residual=True,
    )
    blind, log_total = blind[..., None, None], log_total.mT.reshape(rows, count, heads, group, 1)
    return jnp.where(blind, 0, output.reshape(queries.shape)), jnp.where(
        blind, xla.UNSEEN, log_total
    )


def works(spec: ModelSpec, block: int) -> bool:
    """Support depends on the card, cuDNN and the head size, so it is tried against plain XLA."""
    count, group = FEWEST_QUERIES, spec.heads // spec.kv_heads
    shapes = [(count, spec.kv_heads, group), (block, spec.kv_heads), (block, spec.kv_heads)]
    queries, keys, values = (
        jax.random.normal(jax.random.key(n), (1, *shape, spec.head_dim), jnp.bfloat16)
        for n, shape in enumerate(shapes)
    )
    # The first query sees nothing, as happens in a block that lies ahead of it.
    given = queries * spec.head_dim**-0.5, keys, values, jnp.tri(count, block, -1, dtype=bool)[None]
    try:
        (ours, our_log), (plain, plain_log) = (jax.jit(f)(*given) for f in (attend, xla.attend))
        agrees = bool(
            jnp.allclose(ours[:, 1:], plain[:, 1:], atol=0.05)
            & jnp.allclose(our_log[:, 1:], plain_log[:, 1:], atol=0.02)
            & jnp.isfinite(ours).all()
            & (our_log[:, 0] < xla.UNSEEN / 2).all()
        )
        verdict = "fused by cuDNN" if agrees else "blockwise, as cuDNN's result differs"
    except Exception as error:  # JAX, XLA and cuDNN each refuse in their own way
        agrees, verdict = False, f"blockwise ({str(error).partition(chr(10))[0][:120]})"
    log.info("attention is %s", verdict)
    return agrees
