"""Attention in NumPy, and pools whose unused memory is NaN, for the tests of Hopper's kernels."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from twinkv_common.model.families import read_config
from twinkv_jax.cache.pool import PAGE, KvPool

TOLERANCE = 0.05  # the kernels round queries, weights and outputs to bfloat16


def random_tokens(rng, *shape):
    return rng.normal(size=shape).astype(jnp.bfloat16)


def random_sinks(rng, heads, group):
    """From some that take nothing to some that take much of a long row's softmax."""
    return rng.uniform(0, 10, (heads, group)).astype(np.float32)


def attend(query, keys, values, sinks=None):
    """One token's `query [H, G, D]` over all of `keys [S, H, D]`."""
    scores = np.einsum("hgd,shd->hgs", query, keys.astype(np.float64)) / query.shape[-1] ** 0.5
    if sinks is not None:
        scores = np.concatenate([scores, sinks[..., None]], -1)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return np.einsum("hgs,shd->hgd", weights[..., : len(keys)], values.astype(np.float64))


def check_paged(kernel, *, tokens, starts, counts, heads, group, dim, sinks=False):
    rng = np.random.default_rng(0)
    starts = np.array(starts, np.int32)
    lengths = starts + np.array(counts, np.int32)
    rows = len(starts)
    width = (lengths.max() // PAGE // 32 + 1) * 32  # so that cases share a program
    # Sharp scores let few keys decide an output, so that a lost page shows in a long row.
    queries = rng.normal(scale=3, size=(rows, tokens, heads, group, dim)).astype(np.float32)
    kv = random_tokens(rng, 2, rows, width * PAGE, heads, dim)
    table = rng.permutation(rows * width).reshape(rows, width).astype(np.int32)
    pool = np.empty((2, rows * width, PAGE, heads, dim), kv.dtype)
    for row, length in enumerate(lengths):
        kv[:, row, length:] = np.nan
        pool[:, table[row]] = kv[:, row].reshape(2, width, PAGE, heads, dim)
        # The interpreter refuses to read outside the pool.
        first_unused = -(-length // PAGE) if counts[row] else 0
        table[row, first_unused:] = 2**20

    bits = KvPool(*jnp.asarray(pool.view(np.uint16)))
    sinks = random_sinks(rng, heads, group) if sinks else None
    ours = np.asarray(kernel(queries, bits, table, starts, lengths, sinks, interpret=True))

    assert ours.shape == queries.shape
    assert np.isfinite(ours).all()
    for row, count in enumerate(counts):
        for token in range(count):
            expected = attend(queries[row, token], *kv[:, row, : starts[row] + token + 1], sinks)
            np.testing.assert_allclose(ours[row, token], expected, atol=TOLERANCE)


def small_spec(sinks=False, **changes):
    """A Gemma 3 with one layer that slides and one that does not."""
    config = {
        "model_type": "gemma3_text",
        "num_hidden_layers": 2,
        "sliding_window_pattern": 2,
        "sliding_window": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
    }
    spec = read_config(config | changes)
    layers = [replace(layer, mixer=replace(layer.mixer, sinks=sinks)) for layer in spec.layers]
    return replace(spec, layers=tuple(layers))


def worst_share_of_tolerance(comparisons):
    return np.max([np.abs(ours - expected).max() / limit for ours, expected, limit in comparisons])
