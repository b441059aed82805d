"""Several ranks against one: JAX on virtual devices, MLX on local processes."""

import numpy as np
import pytest

from tests.support.engine_checks import TOKENS, computed, text, worst_error
from tests.support.models import HYBRID, RAW, empty_engine, feed, load_engine, source_of
from twinkv_common.engine import Row, run_step
from twinkv_common.errors import StartupError

BOTH = [("jax", 2), ("mlx", 2)]
RARER = (
    "gemma3",
    "gemma4_moe",
    "gemma4_shared_kv",
    "gpt_oss",
    "deepseek_v4",
    "qwen3_next",
    "ministral3",
)


@pytest.mark.parametrize(
    ("backend", "tp_size", "name"),
    [(*ranks, name) for ranks in BOTH for name in ("llama", "qwen3_5_moe")]
    + [pytest.param(*ranks, name, marks=pytest.mark.slow) for ranks in BOTH for name in RARER]
    + [pytest.param("jax", 4, "qwen3", marks=pytest.mark.slow)],
)
def test_logits_match_transformers(backend, tp_size, name):
    """At four, each of the two KV heads is on two ranks."""
    assert worst_error(load_engine(backend, source_of(name), tp_size=tp_size)[0], name) < 1e-3


@pytest.mark.parametrize(
    ("backend", "tp_size", "name"),
    [(*ranks, name) for ranks in BOTH for name in ("qwen3_5", "gemma3", "gemma4", "deepseek_v4")]
    + [("jax", 4, "qwen3")],
)
@pytest.mark.slow
def test_a_state_saved_at_one_degree_opens_at_another(backend, tp_size, name):
    engines = [empty_engine("mlx", name), load_engine(backend, source_of(name), tp_size=tp_size)]
    for (source, limits), (target, _) in (engines, engines[::-1]):
        sequence, saved = computed(source, limits, text(70, 0))
        target.start(1, target.open(None, 0, 99), None, RAW, [], [])
        target.restore_kv(1, source.export_kv(sequence, range(70)), range(70))
        if limits.has_checkpoints:
            target.restore_checkpoint(1, source.export_checkpoint(saved))
        np.testing.assert_allclose(feed(target, 1, [5]), feed(source, 0, [5]), atol=1e-3)


@pytest.mark.parametrize(("backend", "tp_size"), BOTH)
@pytest.mark.slow
def test_drafts_from_the_head_are_those_of_one_device(backend, tp_size):
    results = []
    for engine, _ in (
        load_engine("mlx", HYBRID, mtp=True),
        load_engine(backend, HYBRID, mtp=True, tp_size=tp_size),
    ):
        engine.start(0, engine.open(None, 0, 99), None, RAW, TOKENS, [])
        feed(engine, 0, TOKENS)
        draft = engine.draft({0: 7})[0]
        run_step(engine, [Row(0, [7, *draft], True, drafted=len(draft))])
        engine.commit({0: 2})
        results.append([*draft, *feed(engine, 0, [9])])
    np.testing.assert_allclose(*results, atol=1e-3)


@pytest.mark.parametrize(("backend", "tp_size"), BOTH)
@pytest.mark.slow
def test_a_slide_is_that_of_one_device(backend, tp_size):
    results = []
    for engine, limits in (
        empty_engine("mlx", "llama"),
        load_engine(backend, source_of("llama"), tp_size=tp_size),
    ):
        sequence, _ = computed(engine, limits, text(70, 0))
        engine.start(1, engine.slide(sequence, [range(9), range(30, 70)], 99), None, RAW, [], [])
        results.append(feed(engine, 1, [5]))
    np.testing.assert_allclose(*results, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "tp_size", "bits", "cause"),
    [
        ("llama", 3, None, "4 query heads"),
        ("qwen3_5", 4, None, "2 recurrent key heads"),
        ("qwen3", 2, 4, "quantised groups"),
    ],
)
def test_a_degree_that_cannot_work(name, tp_size, bits, cause):
    with pytest.raises(StartupError, match=cause):
        load_engine("jax", source_of(name), tp_size=tp_size, bits=bits)
