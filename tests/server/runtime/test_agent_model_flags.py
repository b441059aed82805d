"""What start-up makes of the flags for the models that agents run. No engine is loaded."""

import json

import pytest

from tests.support.models import BACKENDS, CACHE_DIR, FIXTURES
from twinkv_common.errors import StartupError
from twinkv_server.runtime.backends import select_backend
from twinkv_server.runtime.capacity import choose_limits
from twinkv_server.runtime.startup import find_model
from twinkv_server.settings import Settings

GOLDEN = FIXTURES / "golden"


def start(backend, folder, **flags):
    settings = Settings(model=str(folder), **flags)
    chosen = select_backend(backend, CACHE_DIR)
    spec = find_model(settings, chosen).spec
    return spec, choose_limits(settings, chosen, spec)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("deepseek_v4", {"context_shift": "slide"}, "compressed rows .*: use rebuild"),
        ("gpt_oss", {"context_shift": "slide"}, "sliding windows .*: use rebuild"),
        ("gemma4", {"context_shift": "slide"}, "sliding windows .*: use rebuild"),
        ("qwen3_next", {"context_shift": "slide"}, "recurrent layers .*: use rebuild"),
        ("deepseek_v4", {"kv_bits": 8}, "--kv-bits 8 .*: drop it"),
    ],
)
def test_a_flag_that_a_kind_of_layer_rules_out_is_refused(backend, name, flags, cause):
    with pytest.raises(StartupError, match=cause):
        start(backend, GOLDEN / name, **flags)


def test_a_model_that_mlx_lm_cannot_take_either_is_refused_for_both_causes(tmp_path):
    config = json.loads((GOLDEN / "gpt_oss" / "config.json").read_text())
    config["rope_scaling"] = {"rope_type": "unheard_of"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=r"rope_scaling.* own code, and mlx-lm cannot load"):
        start("mlx", tmp_path)


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4", "gemma4_moe", "qwen3_next", "ministral3"])
@pytest.mark.parametrize(
    "flags",
    [
        {"dtype": "float16"},
        {"quantize": 4},
        {"ctx": 1024, "context_shift": "rebuild", "deterministic": True},
    ],
    ids=str,
)
def test_the_flags_that_the_generic_path_takes_are_taken_for_a_family(name, flags):
    """Released versions ran these through mlx-lm's own code."""
    spec, limits = start("mlx", GOLDEN / name, **flags)
    assert not spec.generic and limits.archives
