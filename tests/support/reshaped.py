"""The golden models in other shapes, for tests in which a size matters."""

import json
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from tests.support.models import source_of
from twinkv_common.model.families import read_config


def reshaped(folder, name, **changes):
    """The model with these changes to its config. Its weights are random, with any MTP head's."""
    config = json.loads(Path(source_of(name), "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    spec = replace(read_config(config), mtp=True)
    mx.random.seed(0)
    weights = {}
    for key, weight in spec.weights.items():
        if weight.role == "indices":
            weights[key] = mx.random.randint(0, spec.layers[0].experts.count, weight.shape)
        else:
            weights[key] = 0.2 * mx.random.normal(weight.shape) + ("norm" in key)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder
