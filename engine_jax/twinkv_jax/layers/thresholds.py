"""Finds where top-k and top-p cut a row of probabilities, with no sort of the vocabulary.

Positive floats order as their bits do, so a threshold is an integer.
"""

import jax.numpy as jnp
from jax import Array, lax

SHORTLISTED = 64  # the likeliest tokens, within which most requests cut

_BLOCK = 64
_PROBABILITY_BITS = 30  # in which floats from 0 to 1 differ


def reaches(probs: Array, threshold: Array) -> Array:
    return lax.bitcast_convert_type(probs, jnp.int32) >= threshold


def shortlist(probs: Array) -> Array:
    """The highest `probs`. They are all in the blocks of the vocabulary with the highest peaks."""
    if len(probs) > SHORTLISTED * _BLOCK:
        blocks = jnp.pad(probs, (0, -len(probs) % _BLOCK)).reshape(-1, _BLOCK)
        _, highest = lax.top_k(blocks.max(1), SHORTLISTED)
        probs = blocks[highest].reshape(-1)
    return lax.top_k(probs, min(SHORTLISTED, len(probs)))[0]


def find_in_shortlist(probs: Array, weights: Array, enough: Array) -> Array:
    """As `find`, by trying each of a few `probs` as the threshold."""
    bits = lax.bitcast_convert_type(probs, jnp.int32)
    kept = jnp.where(bits >= bits[:, None], weights, 0).sum(1)
    return jnp.where(kept >= enough, bits, 0).max()


def find(probs: Array, weights: Array, enough: Array, bits_at_once: int) -> Array:
    """The highest threshold at which the `weights` of the `probs` that reach it are `enough`.

    It is found digit by digit, in one pass over the vocabulary for each.
    """

    def add_digit(place: Array, threshold: Array) -> Array:
        unit = 1 << (_PROBABILITY_BITS - bits_at_once * (place + 1))
        candidates = [threshold + unit * digit for digit in range(1, 2**bits_at_once)]
        kept = _sums([jnp.where(reaches(probs, each), weights, 0) for each in candidates])
        return threshold + unit * ((kept >= enough) & (kept > 0)).sum()

    # A loop would cut a GPU's command buffer.
    digits = _PROBABILITY_BITS // bits_at_once
    found: Array = lax.fori_loop(0, digits, add_digit, jnp.int32(0), unroll=bits_at_once > 1)
    return found


def _sums(vectors: list[Array]) -> Array:
    """The sum of each. As one reduction of many operands, XLA reads their common source once."""

    def add(left: list[Array], right: list[Array]) -> list[Array]:
        return [a + b for a, b in zip(left, right, strict=True)]

    return jnp.stack(lax.reduce(vectors, [jnp.float32(0)] * len(vectors), add, (0,)))
