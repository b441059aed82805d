"""The models that tests run, and engines over them."""

from functools import cache
from pathlib import Path

from twinkv_common.engine import Row, Sampling
from twinkv_common.sizing import size_for
from twinkv_server.backends import select_backend
from twinkv_server.model_files import ModelFiles

FIXTURES = Path(__file__).parent / "fixtures"
# Kept between runs, since compiling is most of what the JAX tests cost.
CACHE_DIR = Path(__file__).parent.parent / ".twinkv_cache"
HYBRID = FIXTURES / "tiny-hybrid" / "model"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BACKENDS = ["jax", "mlx"]
RAW = Sampling(temperature=0, keep_logits=True)


def source_of(name):
    return str({"smollm2": SMOLLM2, "tiny-hybrid": HYBRID}.get(name, FIXTURES / "golden" / name))


def load_engine(backend, source, dtype="float32", ctx=512, cache_bytes=None):
    files = ModelFiles.find(str(source))
    chosen = select_backend(backend, CACHE_DIR)
    limits = size_for(files.spec, chosen.device, 4, dtype, ctx, cache_bytes)
    return chosen.load(files.weights(), files.spec, limits), limits


@cache
def _shared_engine(backend, name):
    return load_engine(backend, source_of(name))


def empty_engine(backend, name):
    engine, limits = _shared_engine(backend, name)
    engine.reset()
    return engine, limits


def feed(engine, lane, tokens):
    """The logits after these tokens."""
    for start in range(0, len(tokens), 256):
        [sample] = engine.step([Row(lane, tokens[start : start + 256], start + 256 >= len(tokens))])
    return sample.logits


def cold(engine, tokens, lane=3):
    sequence = engine.open(None, 0, len(tokens))
    engine.start(lane, sequence, None, RAW, tokens, [])
    logits = feed(engine, lane, tokens)
    engine.release(sequence)
    return logits
