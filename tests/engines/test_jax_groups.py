"""How the JAX engine cuts a model's layers into programs."""

from dataclasses import replace
from itertools import pairwise
from string import ascii_lowercase

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.configs import CONFIG_27B
from tests.support.models import FIXTURES, RAW, feed, load_engine, source_of
from twinkv_common.engine import Row, run_step
from twinkv_common.model.families import read_config
from twinkv_jax import model
from twinkv_jax.layers.groups import LayerGroup, cut_into_groups

LAYER = read_config(CONFIG_27B).layers[-1]
KINDS = {
    letter: replace(LAYER, mixer=replace(LAYER.mixer, window=1 + index))
    for index, letter in enumerate(ascii_lowercase)
}


@pytest.mark.parametrize(
    ("pattern", "sizes", "programs"),
    [
        pytest.param("a" * 32, [4] * 8, 1, id="llama"),
        pytest.param("aaab" * 16, [4] * 16, 1, id="qwen3.5"),
        pytest.param("ab" * 12, [4] * 6, 1, id="gpt-oss"),
        pytest.param("aaaaab" * 5, [6] * 5, 1, id="gemma 4"),
        pytest.param("aaaab" * 3 + "ccccd" * 4, [5] * 7, 2, id="gemma 4 with shared KV"),
        pytest.param("aab" + "cd" * 20, [3] + [4] * 10, 2, id="deepseek v4"),
    ],
)
def test_groups_follow_the_pattern_of_the_layers(pattern, sizes, programs):
    layers = tuple(KINDS[letter] for letter in pattern)
    groups = cut_into_groups(layers)
    assert [len(group.layers) for group in groups] == sizes
    assert len(set(groups)) == programs
    assert tuple(layer for group in groups for layer in layers[group.indices]) == layers


def test_a_group_tells_the_kv_that_it_borrows_from_the_kv_that_it_makes():
    readers = [replace(LAYER, mixer=replace(LAYER.mixer, kv_layer=index)) for index in (1, 3)]
    group = LayerGroup.of((LAYER,) * 4 + tuple(readers), start=2, stop=6)
    assert group.borrowed == {1}
    assert group.own_sources == ((3, 1),)


@pytest.mark.slow
def test_a_chunk_and_its_rider_read_the_kv_of_earlier_groups(monkeypatch):
    """Layers 2 and 3 read the KV of 0 and 1. Each layer also has an input of its own."""

    def cut_apart(layers):
        return [LayerGroup.of(layers, *bounds) for bounds in pairwise([0, 1, 3, 4])]

    monkeypatch.setattr(model, "cut_into_groups", cut_apart)
    engine, _ = load_engine("hopper-steps", source_of("gemma4_shared_kv"))
    golden = load_file(FIXTURES / "golden" / "gemma4_shared_kv.safetensors")
    tokens = golden["tokens"].tolist()
    expected = dict(zip(golden["rows"].tolist(), golden["logits"], strict=True))
    for lane in range(2):
        engine.start(lane, engine.open(None, 0, 128), None, RAW, [], [])
    feed(engine, 0, tokens[:69])
    rows = [Row(0, tokens[69:70], True), Row(1, tokens[:70], True)]
    for [sample] in run_step(engine, rows):
        np.testing.assert_allclose(sample.logits, expected[69], atol=1e-3)
