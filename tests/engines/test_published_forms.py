"""The files that DeepSeek, OpenAI, Qwen, Google, NVIDIA and Mistral publish, and MLX's of them."""

import json
import re
from dataclasses import is_dataclass, replace

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.configs import CONFIG_DEEPSEEK_V4_FLASH, CONFIG_GPT_OSS_20B
from tests.support.conversions import convert, stock_logits
from tests.support.engine_checks import TOKENS, last_logits
from tests.support.gpu_formats import save_model
from tests.support.models import FIXTURES, RAW, feed, load_engine
from tests.support.published import RELEASES, modelopt_mix, release
from twinkv_common.errors import StartupError
from twinkv_common.model.families import read_config
from twinkv_common.model.sharding import Sharding
from twinkv_jax.mesh import Mesh
from twinkv_jax.weights.loader import load_weights
from twinkv_jax.weights.packed import unpack
from twinkv_jax.weights.random import random_weights
from twinkv_server.model_files import ModelFiles

GOLDEN = load_file(FIXTURES / "golden" / "published.safetensors")
ONLY_ON_JAX = ("qwen3_next-fp8", "qwen3_next-awq")
# From DeepSeek's names to those of oMLX and of the forks of mlx-lm that made the conversions.
PORTED_NAMES = {
    r"^embed\.": "model.embed_tokens.",
    r"^head\.": "lm_head.",
    r"^hc_head_": "model.hc_head.",
    r"^(layers|norm)\.": r"model.\1.",
    r"\.hc_(attn|ffn)_": r".\1_hc.",
    r"\.gate\.bias": ".gate.e_score_correction_bias",
    r"\.experts\.0\.": ".switch_mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_matches_transformers(name, backend, folder, tp_size=1):
    ours = last_logits(load_engine(backend, folder, tp_size=tp_size)[0])
    np.testing.assert_allclose(ours, GOLDEN[name][[0, 2, 3]], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "backend", "tp_size"),
    [
        *((name, "mlx", 1) for name in RELEASES if name not in ONLY_ON_JAX),
        slow("deepseek_v4", "jax", 1),
        slow("qwen3_next-awq", "jax", 1),
        slow("deepseek_v4", "mlx", 2),
        slow("gpt_oss", "mlx", 2),
        slow("gpt_oss", "jax", 2),
        slow("qwen3_next-fp8", "jax", 2),
    ],
)
def test_a_release_gives_transformers_logits(name, backend, tp_size, tmp_path):
    assert_matches_transformers(name, backend, release(name).save(tmp_path), tp_size)


def test_unpacked_gpt_oss_has_its_square_experts_transposed(tmp_path):
    assert_matches_transformers("gpt_oss", "mlx", release("gpt_oss").save_plain(tmp_path))


def held_by_jax(folder):
    files = ModelFiles.find(str(folder))
    spec = replace(files.as_stored(files.weights(), files.lists_mtp_head()), widened=True)
    return spec, load_weights(files.weights(), Sharding(spec, 1), Mesh(1), "float32")


def assert_same_weights(packed, plain):
    def check(matrix, expected):
        np.testing.assert_array_equal(jax.jit(unpack)(matrix), expected)

    jax.tree.map(check, packed, plain, is_leaf=is_dataclass)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RELEASES if "shared_kv" not in name])
def test_jax_holds_a_release_exactly_and_in_the_bytes_that_sizing_counts(name, tmp_path):
    """This costs far less than compiling each model's steps, and covers the MTP heads."""
    spec, held = held_by_jax(release(name).save(tmp_path / "packed"))
    assert_same_weights(held, held_by_jax(release(name).save_plain(tmp_path / "plain"))[1])
    distinct = {id(part): part for part in jax.tree.leaves(held)}  # `Ends` repeats some
    assert sum(part.nbytes for part in distinct.values()) == spec.weight_bytes(4)


def ported_deepseek_v4(folder):
    """Experts are stacked, `wo_a` is in groups, and all scales are by row, in groups of 32."""
    made = release("deepseek_v4")
    tensors = {}
    for name, tensor in made.stored.items():
        if name.startswith("mtp.") or re.search(r"\.experts\.[12]\.", name):
            continue
        if ".experts.0." in name:
            names = [name.replace(".experts.0.", f".experts.{expert}.") for expert in range(3)]
            tensor = np.stack([made.stored[each] for each in names])
        elif name.endswith(".scale"):
            tensor = tensor.repeat(128, 0).repeat(4, 1)
        if name.endswith(".scale"):
            name, tensor = f"{name}s", tensor.view(np.uint8)
        elif tensor.itemsize == 1:
            tensor = tensor.view(np.uint32)
        if ".wo_a." in name:
            tensor = tensor.reshape(made.config["o_groups"], -1, tensor.shape[-1])
        for pattern, replacement in PORTED_NAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    return save_model(folder, made.config | {"quantization": {"bits": 8, "mode": "mxfp8"}}, tensors)


def test_deepseek_v4_as_its_mlx_ports_save_it(tmp_path):
    assert_matches_transformers("deepseek_v4", "mlx", ported_deepseek_v4(tmp_path))


@pytest.mark.slow
def test_jax_reads_that_port_too(tmp_path):
    _, plain = held_by_jax(release("deepseek_v4").save_plain(tmp_path / "plain"))
    _, ported = held_by_jax(ported_deepseek_v4(tmp_path / "ported"))
    assert_same_weights(ported, plain._replace(mtp={}))


def converted(name, folder):
    """mlx-lm keeps gpt-oss's MXFP4 experts as they are. It needs the other models unpacked."""
    made = release(name)
    save = made.save if name == "gpt_oss" else made.save_plain
    convert(save(folder / "original"), folder / "mlx", quantize=True, q_bits=8, dtype="float32")
    return folder / "mlx"


CONVERTED = ("gpt_oss", "qwen3_next-fp8", "gemma4_moe-nvfp4", "gemma4_shared_kv-nvfp4", "mistral3")


@pytest.mark.parametrize(
    ("name", "backend", "tp_size"),
    [
        *(slow(name, "mlx", 1) for name in CONVERTED),
        slow("qwen3_next-fp8", "jax", 1),
        slow("gemma4_moe-nvfp4", "jax", 1),
        slow("qwen3_next-fp8", "mlx", 2),
    ],
)
def test_a_conversion_gives_stock_mlx_lms_logits(name, backend, tp_size, tmp_path):
    folder = converted(name, tmp_path)
    ours = last_logits(load_engine(backend, folder, tp_size=tp_size)[0])
    np.testing.assert_allclose(ours, stock_logits(folder), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVERTED)
def test_a_conversions_config_and_index_say_what_its_files_do(name, tmp_path):
    files = ModelFiles.find(str(converted(name, tmp_path)))
    assert files.spec.packings == files.as_stored(files.weights()).packings != {}


@pytest.mark.parametrize("name", [name for name in RELEASES if name != "qwen3_next-awq"])
def test_a_releases_config_says_what_its_files_do(name, tmp_path):
    files = ModelFiles.find(str(release(name).save(tmp_path)))
    mtp = files.spec.layout.packed_head
    expected = files.as_stored(files.weights(), mtp).packings
    assert replace(files.spec, mtp=mtp).packings == expected != {}


def test_configs_give_the_sizes_of_the_real_files():
    """These are the `total_size` of each index. V4's blocks' scales are held for each row."""
    assert read_config(CONFIG_GPT_OSS_20B).weight_bytes(2) == 13_761_264_768
    v4 = replace(read_config(CONFIG_DEEPSEEK_V4_FLASH), mtp=True)
    for widened in (False, True):
        assert 1 < replace(v4, widened=widened).weight_bytes(2) / 159_609_485_896 < 1.002


@pytest.mark.slow
def test_deepseek_v4s_packed_head_drafts_on_mlx_what_it_does_dequantised(tmp_path):
    made = release("deepseek_v4")
    drafts = []
    for folder in (made.save(tmp_path / "packed"), made.save_plain(tmp_path / "plain")):
        assert ModelFiles.find(str(folder)).lists_mtp_head()
        engine, _ = load_engine("mlx", folder, mtp=True)
        engine.start(0, engine.open(None, 0, 99), None, RAW, TOKENS, [])
        feed(engine, 0, TOKENS)
        drafts.append(engine.draft({0: 7})[0])
    assert drafts[0] == drafts[1] and len(set(drafts[0])) > 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v4", "gemma4_moe-nvfp4"])
def test_random_weights_have_the_forms_of_a_release(name, tmp_path):
    spec, held = held_by_jax(release(name).save(tmp_path))
    drawn = random_weights(Sharding(spec, 1), Mesh(1), "float32")
    assert jax.eval_shape(lambda: drawn) == jax.eval_shape(lambda: held)
    first = drawn.layers[0]
    if name == "deepseek_v4":
        pairs = {tuple(row) for row in first["mlp.gate.tid2eid"].tolist()}
        assert pairs == {(0, 1), (1, 2), (2, 0)}
        weights = unpack(first["mlp.switch_mlp.up_proj.weight"])
        assert weights.std() == pytest.approx(spec.width**-0.5, rel=0.05)
    else:  # zeros would silence the experts, or the whole layer
        for multiplier in ("router.scale", "router.per_expert_scale", "layer_scalar"):
            assert (first[multiplier] == 1).all()


def test_mistrals_own_copy_of_the_weights_is_left_alone(tmp_path):
    folder = release("mistral3").save(tmp_path)
    (folder / "consolidated.safetensors").write_text("these have other names, and are never read")
    index = {"weight_map": {"output.weight": "consolidated.safetensors"}}
    (folder / "consolidated.safetensors.index.json").write_text(json.dumps(index))
    assert ModelFiles.find(str(folder)).weights() == [folder / "model.safetensors"]


def test_modelopt_may_state_its_format_only_in_a_file_of_its_own(tmp_path):
    made = release("gemma4_moe-nvfp4")
    config = {key: value for key, value in made.config.items() if key != "quantization_config"}
    save_model(tmp_path, config, made.stored)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    files = ModelFiles.find(str(tmp_path))
    assert files.as_stored(files.weights()).packing_name == "nvfp4"


@pytest.mark.parametrize("backend", ["mlx", slow("jax")])
def test_a_mix_by_modelopt_computes_what_it_does_dequantised(backend, tmp_path):
    made = modelopt_mix()
    files = ModelFiles.find(str(made.save(tmp_path / "packed")))
    assert files.spec.packings == files.as_stored(files.weights()).packings
    assert files.spec.packing_name == "nvfp4 and FP8"
    expected = last_logits(load_engine("mlx", made.save_plain(tmp_path / "plain"))[0])
    ours = last_logits(load_engine(backend, files.folder)[0])
    np.testing.assert_allclose(ours, expected, atol=1e-3)


def not_powers_of_two(scales):
    return (1.5 * scales.astype(np.float32)).astype(ml_dtypes.bfloat16)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "cause"),
    [
        ("deepseek_v4", "0.attn.wq_b.scale", not_powers_of_two, "not in powers of two"),
        ("deepseek_v4", "0.attn.wq_b.scale", np.transpose, "wq_b.scale has shape (1, 4)"),
        ("deepseek_v4", "0.ffn.experts.1.w2.scale", None, "the other experts differ"),
        ("deepseek_v4", "0.ffn.experts.2.w2.weight", None, "implies (3, 256, 16)"),
        ("gpt_oss", "0.mlp.experts.down_proj_scales", None, "config.json does not declare"),
        ("gpt_oss", "0.mlp.experts.gate_up_proj_bias", np.transpose, "implies (3, 256)"),
        ("gemma4_moe-nvfp4", "0.mlp.up_proj.weight_scale_2", None, "up_proj.weight_scale_2"),
    ],
)
def test_damaged_releases_are_refused(name, tensor, change, cause, tmp_path):
    made = release(name)
    stored = dict(made.stored)
    [key] = [key for key in stored if key.endswith(f"layers.{tensor}")]
    original = stored.pop(key)
    if change:
        stored[key] = change(original)
    with pytest.raises(StartupError, match=re.escape(cause)):
        load_engine("mlx", save_model(tmp_path, made.config, stored))


@pytest.mark.parametrize("backend", ["mlx", slow("jax")])
def test_a_table_that_names_a_missing_expert_is_refused(backend, tmp_path):
    made = release("deepseek_v4")
    name = "layers.0.ffn.gate.tid2eid"
    folder = save_model(tmp_path, made.config, made.stored | {name: made.stored[name] + 1})
    with pytest.raises(StartupError, match=r"experts from 1 to 3, but config\.json has 3"):
        load_engine(backend, folder)
