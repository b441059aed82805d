"""Drafts never linger in a state, and a slide moves the right keys."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401 - lets NumPy read bfloat16
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.engine_checks import computed, same, text
from tests.support.models import (
    BACKENDS,
    CONTRACT_MODELS,
    HYBRID,
    MORE_CONTRACT_MODELS,
    RAW,
    cases,
    cold,
    empty_engine,
    feed,
    load_engine,
    source_of,
)
from twinkv_common.engine import Row, Sampling, run_step
from twinkv_server.model_files import ModelFiles
from twinkv_server.runtime.model import Model

each_backend = pytest.mark.parametrize("backend", BACKENDS)


def decode(engine, lane, prompt, settings, count):
    engine.start(lane, engine.open(None, 0, 200), None, settings, prompt, [])
    tokens = []
    for _ in range(count):
        tokens.append(run_step(engine, [Row(lane, tokens[-1:] or prompt, True)])[0][0].token)
    return tokens


@pytest.mark.parametrize(
    ("backend", "name"),
    cases([*BACKENDS, "hopper-steps"], CONTRACT_MODELS) + cases(BACKENDS, MORE_CONTRACT_MODELS),
)
def test_none_some_and_all_drafts_accepted_in_one_batch(backend, name):
    engine, _ = empty_engine(backend, name)
    settings = Sampling(seed=5, frequency_penalty=1, keep_logits=True)
    prompt, right = text(60, 0), [0, 2, 7, None]
    plain = decode(engine, 0, prompt, settings, 12)
    rows = []
    for lane, count in enumerate(right):
        decode(engine, lane, prompt, settings, 1)
        draft = (
            []
            if count is None
            else plain[1 : 1 + count] + [(t + 1) % 64 for t in plain[1 + count : 8]]
        )
        rows.append(Row(lane, [plain[0], *draft], True, drafted=len(draft)))
    results = run_step(engine, rows)
    drawn = [1 + (count or 0) for count in right]
    assert [[sample.token for sample in samples] for samples in results] == [
        plain[1 : 1 + n] for n in drawn
    ]
    engine.commit(dict(enumerate(drawn[:3])))
    after = run_step(engine, [Row(lane, [plain[n]], True) for lane, n in enumerate(drawn)])
    for n, [sample] in zip(drawn, after, strict=True):
        assert sample.token == plain[n + 1]
        same(sample.logits, cold(engine, prompt + plain[: n + 1]))


@pytest.mark.parametrize(
    ("backend", "name"), cases(BACKENDS, ["qwen3_5", "gemma3", "deepseek_v4", "gemma4_shared_kv"])
)
def test_a_snapshot_taken_after_part_of_a_draft_equals_a_cold_run(backend, name):
    engine, limits = empty_engine(backend, name)
    sequence, _ = computed(engine, limits, text(62, 0))
    run_step(engine, [Row(0, text(6, 1), True, drafted=5)])
    engine.commit({0: 3})
    engine.start(1, engine.open(sequence, 65, 99), engine.checkpoint(0), RAW, [], [])
    same(feed(engine, 1, [4, 5]), cold(engine, text(62, 0) + text(6, 1)[:3] + [4, 5]))


def test_both_mtp_heads_guess_the_reply_even_after_a_restore():
    tokenizer = Model.load(ModelFiles.find(str(HYBRID))).tokenizer
    prompt = tokenizer.encode(
        "<|im_start|>user\nTell me a story.<|im_end|>\n<|im_start|>assistant\n"
    )
    story = tokenizer.encode("Once upon a time a ship sailed")
    for backend in BACKENDS:
        engine, limits = load_engine(backend, HYBRID, mtp=True)
        sequence, saved = computed(engine, limits, prompt)
        engine.start(1, engine.open(sequence, len(prompt), 99), saved, RAW, [], [])
        assert engine.draft({0: story[0], 1: story[0]}) == {0: story[1:4], 1: story[1:4]}


@each_backend
def test_a_slide_turns_keys_to_their_new_places(backend, tmp_path):
    """A first layer's KV depends on nothing but token and position, so there a slide is exact."""
    folder = Path(source_of("qwen3"))
    config = json.loads((folder / "config.json").read_text()) | {
        "num_hidden_layers": 1,
        "layer_types": None,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = {
        k: v.astype(np.float32)
        for k, v in load_file(folder / "model.safetensors").items()
        if "layers.1." not in k
    }
    save_file(weights, tmp_path / "model.safetensors")
    engine, _ = load_engine(backend, tmp_path)
    tokens, ranges = text(250, 0), [range(10), range(80, 150), range(200, 250)]
    source = engine.open(None, 0, 256)
    engine.start(0, source, None, RAW, [], [])
    feed(engine, 0, tokens)
    engine.start(1, engine.slide(source, ranges, 200), None, RAW, [], [])
    np.testing.assert_allclose(
        feed(engine, 1, [3]), cold(engine, [tokens[n] for r in ranges for n in r] + [3]), atol=1e-3
    )
    same(feed(engine, 0, [3]), cold(engine, [*tokens, 3]))
