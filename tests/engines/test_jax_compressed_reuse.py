"""DeepSeek V4 on JAX: a state equals a cold run, at whichever phase of a group it was reached."""

import pytest

from tests.support.engine_checks import computed, same, text
from tests.support.models import RAW, cold, empty_engine, feed
from twinkv_common.engine import Row, run_step

pytestmark = pytest.mark.slow

NAME = "deepseek_v4"
LONGEST_GROUP = 32
TEXT = text(110, 0)


def test_a_fork_at_every_phase_of_a_trunk_that_has_gone_on():
    engine, limits = empty_engine("jax", NAME)
    trunk, _ = computed(engine, limits, TEXT[:33])
    checkpoints = {}
    for length in range(34, 34 + LONGEST_GROUP):
        feed(engine, 0, TEXT[length - 1 : length])
        checkpoints[length] = engine.checkpoint(0)
    tail = text(40, 1)
    for end, checkpoint in checkpoints.items():
        fork = engine.open(trunk, end, end + len(tail))
        engine.start(1, fork, checkpoint, RAW, [], [])
        same(feed(engine, 1, tail), cold(engine, TEXT[:end] + tail))
        engine.release(fork)
    same(feed(engine, 0, TEXT[length:]), cold(engine, TEXT))


def test_a_draft_that_closes_groups_is_rejected_at_any_depth():
    engine, limits = empty_engine("jax", NAME)
    start = 2 * LONGEST_GROUP - 3
    for kept in range(1, 9):
        computed(engine, limits, TEXT[:start])
        tokens = TEXT[start : start + kept] + text(8 - kept, kept)
        run_step(engine, [Row(0, tokens, True, drafted=7)])
        engine.commit({0: kept})
        same(feed(engine, 0, TEXT[start + kept :]), cold(engine, TEXT))
