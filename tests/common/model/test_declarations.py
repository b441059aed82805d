"""What the layers declare, against files that transformers and a past release wrote."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors import safe_open

from tests.support.models import FIXTURES, HYBRID
from twinkv_common.model.families import read_config
from twinkv_common.model.layout import plain_name
from twinkv_common.model.sharding import Sharding


def spec_of(folder):
    return read_config(json.loads((folder / "config.json").read_text()))


def stored_shapes(paths):
    shapes = {}
    for path in paths:
        with safe_open(path, framework="numpy") as file:
            for name in file.keys():  # noqa: SIM118
                shapes[plain_name(name)] = tuple(file.get_slice(name).get_shape())
    return shapes


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "qwen3_5", "gemma3"])
def test_a_family_declares_exactly_the_weights_that_transformers_saves(name):
    folder = FIXTURES / "golden" / name
    declared = {name: weight.shape for name, weight in spec_of(folder).weights.items()}
    assert declared == stored_shapes(folder.glob("*.safetensors"))


def test_the_exports_are_the_tensors_of_disk_format_1():
    saved = FIXTURES / "disk-v1"
    stored = stored_shapes([*saved.rglob("kv-0-34-*"), *saved.rglob("state-66-*")])
    exports = replace(spec_of(HYBRID), mtp="hidden" in stored).exports
    assert {name: export.shape(tokens=34) for name, export in exports.items()} == stored


def test_layers_whose_states_differ_in_shape_have_exports_of_their_own():
    spec = spec_of(FIXTURES / "golden" / "qwen3")
    usual = spec.layers[0]
    narrow = replace(usual, mixer=replace(usual.mixer, kv_heads=1))
    exports = replace(spec, layers=(usual, narrow, usual)).exports
    shapes = {name: export.shape(tokens=5) for name, export in exports.items()}
    assert shapes == {"kv": (2, 2, 5, 2, 16), "kv.1": (1, 2, 5, 1, 16)}


@pytest.mark.parametrize(("name", "tp_size"), [("qwen3_5", 2), ("qwen3", 4), ("gemma3", 4)])
def test_each_rank_gets_what_its_own_model_declares_and_exports_join_again(name, tp_size):
    """At four, each of the two KV heads is on two ranks."""
    spec = spec_of(FIXTURES / "golden" / name)
    sharding = Sharding(replace(spec, mtp=bool(spec.mtp_head)), tp_size)
    for key, weight in sharding.spec.weights.items():
        part = sharding.part(key, np.ones(weight.shape), tp_size - 1, np.concatenate)
        assert part.shape == sharding.local.weights[key].shape
    for key, export in sharding.spec.exports.items():
        whole = np.random.default_rng(0).random(export.shape(tokens=3))
        parts = [sharding.part(key, whole, rank, np.concatenate) for rank in range(tp_size)]
        assert parts[0].shape == sharding.local.exports[key].shape(tokens=3)
        np.testing.assert_array_equal(sharding.whole(key, parts, np.concatenate), whole)
