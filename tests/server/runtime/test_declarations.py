"""Start-up and the docs follow what the engines declare. No engine is loaded."""

import json
import re
from dataclasses import replace

import pytest

from tests.support.gpu_formats import LAYOUTS, MODELS, checkpoint, save_model
from tests.support.models import FIXTURES, HYBRID, ROOT
from twinkv_common.errors import StartupError
from twinkv_common.model.families import FAMILIES
from twinkv_common.model.formats import FORMATS
from twinkv_common.model.sizing import Device
from twinkv_common.model.support import FULL_SUPPORT, Feature, Kind
from twinkv_jax import support as jax_support
from twinkv_mlx import support as mlx_support
from twinkv_server.disk.binding import precision
from twinkv_server.runtime.backends import Backend, GenericPath
from twinkv_server.runtime.capacity import choose_limits
from twinkv_server.runtime.startup import find_model
from twinkv_server.settings import Settings

DEVICE = Device("cuda", "", 2**34, asynchronous=True)
JAX = Backend("JAX", DEVICE, load=None, support=jax_support.SUPPORT)
MLX = Backend(
    "MLX",
    DEVICE,
    load=None,
    support=mlx_support.SUPPORT,
    generic=GenericPath(support=mlx_support.GENERIC_SUPPORT, measure=lambda folder, spec: spec),
)


def limits_for(backend, folder, **flags):
    settings = Settings(model=str(folder), **flags)
    return choose_limits(settings, backend, find_model(settings, backend).spec)


def accepts(backend, folder, **flags):
    try:
        limits_for(backend, folder, **flags)
    except StartupError:
        return False
    return True


def without(**removed):
    left = {name: getattr(FULL_SUPPORT, name) - items for name, items in removed.items()}
    return Backend("lesser", DEVICE, load=None, support=replace(FULL_SUPPORT, **left))


def documented_models():
    """Each `model_type` in the table of models, with its cells from "Engines" on."""
    page = (ROOT / "docs" / "models.md").read_text()
    table = page[page.index("| `model_type` |") :].split("\n\n")[0]
    for row in table.splitlines()[2:]:
        names, *cells = (cell.strip() for cell in row.strip("|").split("|"))
        for name in re.findall(r"`(\w+)`", names) or ["any other"]:
            yield name, cells


def test_the_table_of_models_has_every_family():
    assert {name for name, _ in documented_models()} == {*FAMILIES, "any other"}


def config_of(name):
    """A tiny model's, with heads that 8-bit KV can pack, and any MTP head that it may have."""
    if name not in FAMILIES:
        return {"model_type": name}
    if name == "mistral3":
        return {"model_type": name, "text_config": config_of("ministral3")}
    fixture = FIXTURES / "golden" / name.removesuffix("_text").removesuffix("_unified")
    config = json.loads((fixture / "config.json").read_text())
    return config | {"model_type": name, "head_dim": 64, "num_nextn_predict_layers": 1}


@pytest.mark.parametrize(("name", "cells"), list(documented_models()))
def test_the_table_of_models_says_what_start_up_does(name, cells, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_of(name)))
    engines, slide, drafts, packed_kv, parallel = cells
    backends = [backend for backend in (JAX, MLX) if accepts(backend, tmp_path)]
    assert backends == {"both": [JAX, MLX], "MLX": [MLX]}[engines]
    for backend in backends:
        spec = find_model(Settings(model=str(tmp_path)), backend).spec
        support = backend.support_for(spec)
        assert limits_for(backend, tmp_path).archives
        assert accepts(backend, tmp_path, context_shift="rebuild")
        assert accepts(backend, tmp_path, context_shift="slide") == (slide == "yes")
        assert accepts(backend, tmp_path, speculate="ngram") == ("`ngram`" in drafts)
        assert bool(spec.mtp_head and Kind.MTP_HEAD in support.kinds) == ("`mtp`" in drafts)
        assert accepts(backend, tmp_path, tensor_parallel=2) == (parallel == "yes")
        assert (Feature.BATCHING in support.features) == (parallel == "yes")
        assert accepts(backend, tmp_path, kv_bits=8) == (packed_kv == "yes")


def test_the_table_of_formats_says_what_the_engines_declare():
    page = (ROOT / "docs" / "models.md").read_text()
    documented = {}
    for row in page[page.index("| Format | Engines |") :].split("\n\n")[0].splitlines()[2:]:
        names, engines, _ = (cell.strip() for cell in row.strip("|").split("|"))
        documented |= dict.fromkeys(names.split(", "), {"both": [JAX, MLX], "JAX": [JAX]}[engines])
    assert documented == {
        row.name: [backend for backend in (JAX, MLX) if row in backend.support.formats]
        for row in FORMATS
    }


def config_in(layout, folder, config=MODELS["dense"]):
    return save_model(folder, config | {"quantization_config": LAYOUTS[layout].settings}, {})


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("fp8-block", "FP8"),
        ("awq", "AWQ"),
        ("gptq", "GPTQ"),
        ("gptq-v2", "GPTQ v2"),
        ("compressed-int4", "compressed-tensors"),
    ],
)
def test_mlx_refuses_a_format_for_gpus_with_the_fix(layout, name, tmp_path):
    assert accepts(JAX, config_in(layout, tmp_path))
    fix = "use --backend jax, a conversion by mlx-lm, or the bfloat16 original with --quantize"
    with pytest.raises(StartupError, match=f"^{name} quantisation .* MLX engine: {fix} 8 or 4$"):
        limits_for(MLX, tmp_path)


def test_gemma_in_a_format_for_gpus_takes_the_generic_path_only_on_mlx(tmp_path):
    config = json.loads((FIXTURES / "golden" / "gemma3" / "config.json").read_text())
    settings = Settings(model=str(config_in("awq", tmp_path, config)))
    assert not find_model(settings, JAX).spec.generic
    assert find_model(settings, MLX).spec.generic


def test_a_format_is_refused_by_name_when_only_modelopts_own_file_states_it(tmp_path):
    save_model(tmp_path, MODELS["dense"], checkpoint(MODELS["dense"], "fp8-tensor").stored)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8_PB_WO"}}')
    files = find_model(Settings(model=str(tmp_path)), JAX)
    with pytest.raises(StartupError, match="FP8_PB_WO quantisation by ModelOpt is not supported"):
        files.as_stored(files.weights())


@pytest.mark.parametrize(
    ("layout", "bits", "key"),
    [
        (None, None, "bfloat16"),
        (None, 8, "bfloat16, 8-bit"),
        (None, 4, "bfloat16, 4-bit"),
        ("fp8-block", None, "bfloat16, FP8"),
        ("awq", None, "bfloat16, 4-bit AWQ"),
    ],
)
def test_the_disk_caches_key_names_the_format(layout, bits, key, tmp_path):
    """Released versions wrote the first three."""
    folder = config_in(layout, tmp_path) if layout else HYBRID
    spec = find_model(Settings(model=str(folder), quantize=bits), JAX).spec
    assert precision(spec, limits_for(JAX, folder, quantize=bits), "any device") == key


@pytest.mark.parametrize(
    ("removed", "flags", "cause"),
    [
        ({"kinds": {Kind.GATED_DELTA}}, {}, "the gated delta rule is not supported by the lesser"),
        ({"formats": FULL_SUPPORT.formats}, {"quantize": 8}, "MLX affine quantisation is not"),
        ({"features": {Feature.DRAFTS}}, {"speculate": "mtp"}, "cannot do --speculate"),
        ({"features": {Feature.SLIDE}}, {"context_shift": "slide"}, "cannot do --context-shift"),
        ({"features": {Feature.TENSOR_PARALLEL}}, {"tensor_parallel": 2}, "cannot do --tensor"),
    ],
)
def test_what_an_engine_does_not_declare_is_refused_by_name(removed, flags, cause):
    with pytest.raises(StartupError, match=cause):
        limits_for(without(**removed), HYBRID, **flags)


def test_a_default_that_an_engine_does_not_declare_is_turned_off():
    full = limits_for(without(), HYBRID)
    assert full.draft and full.lookahead and full.archives
    bare = limits_for(without(features=set(Feature)), HYBRID)
    assert not (bare.draft or bare.lookahead or bare.archives)


def test_lanes_follow_the_device_unless_the_flag_gives_them():
    assert limits_for(JAX, HYBRID).lanes == 32
    assert limits_for(JAX, HYBRID, parallel=3).lanes == 3
