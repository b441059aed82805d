"""A GPU's proposed samples against a CPU's, which are checked against NumPy elsewhere."""

import numpy as np
import pytest

from twinkv_common.engine import Sampling
from twinkv_jax.layers import sampler
from twinkv_jax.layers.sampler import NO_TOKEN, Order, Settings

VOCAB = 20_001  # more than a shortlist, and no whole number of its blocks
ROWS, TOKENS = 8, 3
ALLOW_ALL = np.full((ROWS, TOKENS, -(-VOCAB // 8)), 0xFF, np.uint8)


def state_for(settings):
    numbers = {name: getattr(settings, name, 0) for name in Settings._fields}
    state = sampler.empty_state(lanes=ROWS, vocab=VOCAB)
    return state._replace(settings=np.tile(np.float32([*numbers.values()]), (ROWS, 1)))


def orders_for(drafts):
    return np.int32(
        [
            [
                Order(row, row, position, row, position, drafts[position, row], 0)
                for row in range(ROWS)
            ]
            for position in range(TOKENS)
        ]
    )


def on_a_cpu(settings, logits, orders):
    arrays = (state_for(settings), logits, ALLOW_ALL, orders)
    return np.array(sampler.sample(*arrays, row_by_row=True, logprobs=True)[1])


def both_ways(settings, logits):
    """The drafts are right in the even rows, and wrong from their second token in the odd ones."""
    drafts = np.full((TOKENS, ROWS), NO_TOKEN)
    for position in range(TOKENS - 1):
        drafts[position] = on_a_cpu(settings, logits, orders_for(drafts))[position]
    drafts[1, 1::2] += 1
    orders = orders_for(drafts)
    expected = on_a_cpu(settings, logits, orders)
    assert (expected[-1] == NO_TOKEN).tolist() == [False, True] * (ROWS // 2)
    return np.array(sampler.propose(state_for(settings), logits, orders)), expected


def flat_logits(ties=False):
    """The same at each position, so that a penalty matters."""
    logits = np.random.default_rng(0).standard_normal((ROWS, 1, VOCAB), np.float32)
    return np.repeat(logits.clip(max=2) if ties else logits, TOKENS, axis=1)


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        Sampling(temperature=0, presence_penalty=2, top_p=0.5),
        Sampling(min_p=0.1),
        Sampling(top_k=20, top_p=0.8, temperature=0.3, frequency_penalty=1),
        Sampling(top_k=64, top_p=0.5),
    ],
)
def test_proposals_are_the_samples(settings, ties):
    assert sampler.can_propose(settings)
    np.testing.assert_array_equal(*both_ways(settings, flat_logits(ties)))


@pytest.mark.parametrize("settings", [Sampling(top_k=100, temperature=9), Sampling(top_p=0.5)])
def test_a_cut_past_the_shortlist_would_be_wrong_and_is_not_proposed(settings):
    proposed, expected = both_ways(settings, flat_logits())
    assert (proposed != expected).any()
    assert not sampler.can_propose(settings)
