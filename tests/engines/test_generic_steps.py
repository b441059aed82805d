"""What the generic engine does to mlx-lm's own caches, beyond the contract."""

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

from tests.support.engine_checks import same, text
from tests.support.generic_models import generic_source, save_random_weights
from tests.support.models import RAW, empty_engine, feed, load_engine
from twinkv_common.engine import Row


@pytest.mark.parametrize("length", [5, 31, 32, 33, 64])
@pytest.mark.parametrize("following", [[7], [7, 8, 9]], ids=["decode", "prefill"])
def test_a_dropped_row_leaves_no_trace_wherever_a_window_of_32_stands(length, following, stock):
    engine, _ = empty_engine("mlx", "olmo3")
    prompt = text(length, 0)
    engine.start(0, engine.open(None, 0, 99), None, RAW, prompt, [])
    engine.launch([Row(0, prompt, True)])
    engine.sample({}, set())
    engine.launch([Row(0, (), True, chained=True)])
    engine.result()
    engine.sample({}, {0})
    engine.result()
    same(feed(engine, 0, following), stock(mx.array([prompt + following]))[0, -1])


@pytest.fixture(scope="module")
def stock():
    return load_model(generic_source("olmo3"))[0]


@pytest.mark.slow
@pytest.mark.parametrize("window", [4, 4096], ids=["kv", "window"])
def test_a_step_ahead_copies_neither_kv_nor_a_window(tmp_path, window):
    options = {
        "num_hidden_layers": 2,
        "head_dim": 256,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": window,
        "rope_theta": 10000.0,
    }
    engine, _ = load_engine("mlx", save_random_weights(tmp_path, "olmo3", options))
    engine.start(0, engine.open(None, 0, 512), None, RAW, [], [])
    feed(engine, 0, text(300, 0))
    feed(engine, 0, [1])
    mx.synchronize()
    mx.reset_peak_memory()
    resting = mx.get_active_memory()
    engine.launch([Row(0, [1], True)])
    for _ in range(20):
        engine.sample({}, set())
        engine.launch([Row(0, (), True, chained=True)])
        engine.result()
    one_layers_keys = 512 * 2 * 256 * 4
    assert mx.get_peak_memory() - resting < one_layers_keys / 2
