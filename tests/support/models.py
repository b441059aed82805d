"""The models that tests run, and engines over them."""

import json
import shutil
from dataclasses import replace
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from unittest.mock import patch

import pytest
import tokenizers

from tests.support.generic_models import GENERIC_MODELS, generic_source
from twinkv_common.engine import Row, Sampling, run_step
from twinkv_common.model.packed_kv import with_packed_kv
from twinkv_common.model.sizing import size_for
from twinkv_jax.kernels import Kernels
from twinkv_server.model_files import ModelFiles
from twinkv_server.runtime.backends import select_backend

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
# Kept between runs, since compiling is most of what the JAX tests cost.
CACHE_DIR = ROOT / ".twinkv_cache"
HYBRID = FIXTURES / "tiny-hybrid" / "model"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BACKENDS = ["jax", "mlx"]
# The JAX engine with its steps put together as on these cards, but in plain XLA on the CPU.
GPU_STEPS = {
    "hopper-steps": Kernels(cpu=False, block=128, whole_steps=True),
    "ampere-steps": Kernels(cpu=False, block=128),
}
# Between them, these have every kind of state that a layer can keep.
CONTRACT_MODELS = ["qwen3", "qwen3_5", "gemma3", "deepseek_v4", "gemma4_shared_kv"]
# These keep the same kinds of state, and compute them in other ways.
MORE_CONTRACT_MODELS = ["gpt_oss", "gemma4_moe", "qwen3_next", "ministral3"]
_QUICK_MODELS = {
    "mlx": {"qwen3", "qwen3_5", "gemma3", "deepseek_v4"},
    "jax": {"qwen3", "qwen3_5", "gemma3"},
    "hopper-steps": {"qwen3_5"},
}
RAW = Sampling(temperature=0, keep_logits=True)


def cases(backends, names):
    """Parameters for `backend` and `name`. Each model costs a compilation, so most are slow."""
    return [
        pytest.param(
            backend, name, marks=() if name in _QUICK_MODELS[backend] else pytest.mark.slow
        )
        for backend in backends
        for name in names
        if (backend, name) != ("hopper-steps", "deepseek_v4")  # which never takes whole steps
    ]


def source_of(name):
    if name in GENERIC_MODELS:
        return str(generic_source(name))
    return str({"smollm2": SMOLLM2, "tiny-hybrid": HYBRID}.get(name, FIXTURES / "golden" / name))


def real_template(name):
    """A published chat template, as the trl wheel ships it."""
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")


def stand_in_model(folder, template, special=("<|im_end|>",), markup=()):
    """A long-context hybrid for the fake engine, which reads no weights.

    Its tokenizer is SmolLM2's with a family's control tokens. `special[0]` ends a turn.
    """
    tokenizer = tokenizers.Tokenizer.from_file(
        str(ModelFiles.find(SMOLLM2).folder / "tokenizer.json")
    )
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(markup))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((HYBRID / "config.json").read_text())
    config["text_config"] |= {
        "max_position_embeddings": 2**19,
        "vocab_size": 49_200,
        "eos_token_id": None,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": "<|endoftext|>", "eos_token": special[0]})
    )
    shutil.copy(HYBRID / "model.safetensors", folder)
    shutil.copy(real_template(template), folder / "chat_template.jinja")
    return folder


def load_engine(
    backend,
    source,
    dtype="float32",
    ctx=512,
    cache_bytes=None,
    mtp=False,
    bits=None,
    tp_size=1,
    kv_bits=None,
    more_files=(),
):
    if backend in GPU_STEPS:
        kernels = GPU_STEPS[backend]._replace(sharded=tp_size > 1)
        with patch.object(Kernels, "choose", return_value=kernels):
            return load_engine(
                "jax", source, dtype, ctx, cache_bytes, mtp, bits, tp_size, kv_bits, more_files
            )
    files = ModelFiles.find(str(source))
    chosen = select_backend(backend, CACHE_DIR)
    if files.spec.generic:
        files = replace(files, spec=chosen.generic.measure(files.folder, files.spec))
    weights = [*files.weights(), *more_files]
    spec = files.as_stored(weights, mtp).quantized(bits)
    if kv_bits:
        spec = with_packed_kv(spec)
    limits = size_for(spec, chosen.device, 4, dtype, ctx, cache_bytes, "ngram", tp_size=tp_size)
    limits = replace(limits, lookahead=True)  # so that a CPU checks a GPU's path too
    return chosen.load(weights, spec, limits), limits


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
        [samples] = run_step(
            engine, [Row(lane, tokens[start : start + 256], start + 256 >= len(tokens))]
        )
    return samples[0].logits


def cold(engine, tokens, lane=3):
    sequence = engine.open(None, 0, len(tokens))
    engine.start(lane, sequence, None, RAW, tokens, [])
    logits = feed(engine, lane, tokens)
    engine.release(sequence)
    return logits
