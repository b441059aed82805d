"""The weights that `--random-weights` makes: their types, their scales and their ranks."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest

from tests.support.models import CACHE_DIR, HYBRID, cold
from twinkv_common.model.families import read_config
from twinkv_common.model.sharding import Sharding
from twinkv_common.model.sizing import size_for
from twinkv_jax.mesh import Mesh
from twinkv_jax.weights import random
from twinkv_jax.weights.packed import Fp8, Packed, unpack
from twinkv_server.runtime.backends import select_backend

TEXT = json.loads((HYBRID / "config.json").read_text())["text_config"] | {"layer_types": None}
PROMPT = list(range(5, 21))


def spec_of(**changes):
    return replace(read_config(TEXT | changes), random_weights=True)


def weights_of(spec, dtype="bfloat16"):
    select_backend("jax", CACHE_DIR)
    return random.random_weights(Sharding(spec, 1), Mesh(1), dtype)


def logits_of(spec, prompts, dtype, tp_size=1):
    backend = select_backend("jax", CACHE_DIR)
    limits = size_for(spec, backend.device, 4, dtype, 256, tp_size=tp_size)
    engine = backend.load([], spec, limits)
    return np.array([cold(engine, prompt) for prompt in prompts])


def test_64_layers_give_finite_logits_that_follow_the_prompt_and_do_not_echo_it():
    prompts = [PROMPT, [*PROMPT[:-1], 99], [99, *PROMPT[1:]]]
    logits = logits_of(spec_of(num_hidden_layers=64), prompts, "bfloat16")
    plain, other_end, other_start = logits
    assert np.isfinite(logits).all() and 0.5 < logits.std() < 2
    assert plain.argmax() != PROMPT[-1]
    # Tokens that had become alike would choose the same experts.
    assert np.corrcoef(plain, other_end)[0, 1] < 0.3
    assert np.abs(plain - other_start).max() > 1e-3


@pytest.mark.slow
def test_two_ranks_run_the_same_model_as_one():
    spec = replace(spec_of(), mtp=True)
    alone = logits_of(spec, [PROMPT], "float32")
    np.testing.assert_allclose(logits_of(spec, [PROMPT], "float32", tp_size=2), alone, atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "kind", "error"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, Fp8, 0.05),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, Packed, 0.15),
        ({"bits": 8, "group_size": 64}, Packed, 0.02),
        pytest.param({"bits": 3, "group_size": 64}, Packed, 0.15, marks=pytest.mark.slow),
        pytest.param({"bits": 4, "mode": "nvfp4"}, Fp8, 0.05, marks=pytest.mark.slow),
    ],
)
def test_matrices_have_the_format_of_the_config(settings, kind, error):
    name = "mlp.down_proj.weight"
    plain = np.asarray(weights_of(spec_of()).layers[0][name], np.float32)
    packed = weights_of(spec_of(quantization_config=settings)).layers[0][name]
    assert isinstance(packed, kind)
    assert np.linalg.norm(unpack(packed) - plain) < error * np.linalg.norm(plain)


def test_layers_differ():
    first, second, *_ = weights_of(spec_of()).layers
    assert not np.array_equal(first["mlp.up_proj.weight"], second["mlp.up_proj.weight"])


def test_drawing_a_large_matrix_needs_little_memory_beside_it():
    shape = (248320, 5120)
    lowered = random._normal.lower(jax.random.key(0), 1.0, shape=shape, dtype="bfloat16")
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 0.25 * 2 * np.prod(shape)
