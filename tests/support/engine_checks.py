"""States to build in an engine, and ways to compare its logits."""

import random

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model, quantize_model, save_config
from safetensors.numpy import load_file

from tests.support.models import (
    FIXTURES,
    RAW,
    feed,
)
from twinkv_jax.mesh import Mesh


def text(length, seed):
    return random.Random(seed).choices(range(64), k=length)


def same(a, b):
    np.testing.assert_allclose(a, b, atol=1e-4)


def computed(engine, limits, tokens, capacity=256):
    """A sequence in lane 0, and the checkpoint at its end."""
    sequence = engine.open(None, 0, capacity)
    engine.start(0, sequence, None, RAW, tokens, [])
    feed(engine, 0, tokens)
    return sequence, engine.checkpoint(0) if limits.has_checkpoints else None


def worst_error(engine, name):
    golden = load_file(FIXTURES / "golden" / f"{name}.safetensors")
    tokens, ends = golden["tokens"].tolist(), (golden["rows"] + 1).tolist()
    engine.start(0, engine.open(None, 0, len(tokens)), None, RAW, tokens, [])
    logits = [feed(engine, 0, tokens[a:b]) for a, b in zip([0, *ends], ends, strict=False)]
    return np.abs(np.array(logits)[:, golden["columns"]] - golden["logits"]).max()


TOKENS = list(range(5, 45))


def converted(source, folder, bits, group=64, predicate=None):
    """Quantised and saved by mlx-lm, and the logits that it gets on loading that."""
    model, config = load_model(source)
    model.set_dtype(mx.float32)
    model, config = quantize_model(model, config, group, bits, quant_predicate=predicate)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    save_config(config, folder / "config.json")
    return np.array(load_model(folder)[0](mx.array([TOKENS]))[0, -4:])


def last_logits(engine):
    """From a prefill, a few tokens together and one alone, which are different kernels."""
    engine.start(0, engine.open(None, 0, len(TOKENS)), None, RAW, TOKENS, [])
    return np.array([feed(engine, 0, part) for part in (TOKENS[:-3], TOKENS[-3:-1], TOKENS[-1:])])


def record_programs(monkeypatch):
    """A list that gets each JAX program that is run, with its static arguments."""
    calls = []
    run = Mesh.run

    def recorded(mesh, program, *arrays, **static):
        calls.append((program.jitted.__name__, static))
        return run(mesh, program, *arrays, **static)

    monkeypatch.setattr(Mesh, "run", recorded)
    return calls
