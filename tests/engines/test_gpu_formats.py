"""FP8, AWQ, GPTQ and compressed-tensors on the JAX engine.

The logits are transformers', on weights that each format's own library dequantised. See
`fixtures/golden/make_packed.py`.
"""

import re
from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.engine_checks import TOKENS, last_logits
from tests.support.gpu_formats import (
    LAYOUTS,
    MODELS,
    USUALLY_PLAIN,
    checkpoint,
    save_model,
    with_joined_experts,
)
from tests.support.models import FIXTURES, RAW, feed, load_engine
from twinkv_common.errors import StartupError
from twinkv_common.model.sharding import Sharding
from twinkv_jax.mesh import Mesh
from twinkv_jax.weights import gpu_formats
from twinkv_jax.weights.files import read_tensor
from twinkv_jax.weights.loader import load_weights
from twinkv_jax.weights.packed import Fp8, Packed, product_type
from twinkv_server.model_files import ModelFiles

GOLDEN = load_file(FIXTURES / "golden" / "packed.safetensors")
DOWN = "model.layers.0.mlp.down_proj"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def load(folder, tp_size=1, more_files=()):
    """The sharding that start-up would use, and the weights by their declared names."""
    files = ModelFiles.find(str(folder))
    paths = [*files.weights(), *more_files]
    sharding = Sharding(replace(files.as_stored(paths, mtp=True), widened=True), tp_size)
    weights = load_weights(paths, sharding, Mesh(tp_size), "float32")
    named = {"embed_tokens.weight": weights.ends.embedding, "lm_head.weight": weights.ends.output}
    named |= {"norm.weight": weights.ends.norm}
    named |= {f"mtp.{name}": tensor for name, tensor in weights.mtp.items()}
    for index, layer in enumerate(weights.layers):
        named |= {f"layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return sharding, named


def held_weights(matrix):
    """What the held forms stand for."""
    matrix = jax.tree.map(np.asarray, matrix)
    if isinstance(matrix, Fp8):
        values, biases = matrix.values.astype(np.float32), np.zeros_like(matrix.scales)
    elif isinstance(matrix, Packed):
        shifts = np.arange(0, 32, matrix.bits, dtype=np.uint32)
        levels = (matrix.words[..., None] >> shifts) % 2**matrix.bits
        values, biases = levels.reshape(*matrix.words.shape[:-1], -1), matrix.biases
    else:
        return matrix
    group = values.shape[-1] // matrix.scales.shape[-1]
    return values * matrix.scales.repeat(group, -1) + biases.repeat(group, -1)


def assert_holds(made, folder, tp_size=1):
    """Every weight is that of the dequantised model, and takes the bytes that sizing counts."""
    sharding, packed = load(folder, tp_size)
    _, plain = load(made.save_plain(folder / "plain"), tp_size)
    for name, expected in plain.items():
        held = held_weights(packed[name])
        if tp_size > 1 and name.endswith("down_proj.weight"):
            # A row's bias reaches its padding too, which multiplies units that are always zero.
            units = sharding.spec.weights[name].shape[-1]
            held, expected = (
                np.concatenate(np.split(np.asarray(each), tp_size), -1)[..., :units]
                for each in (held, expected)
            )
        np.testing.assert_array_equal(held, expected, err_msg=name)
        assert product_type(packed[name]) == np.float32
    held_bytes = sum(part.nbytes for part in jax.tree.leaves(packed))
    assert held_bytes == tp_size * sharding.local.weight_bytes(4)
    return {name for name, tensor in packed.items() if isinstance(tensor, Packed | Fp8)}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("model", "tp_size"), [("dense", 1), ("experts", 2), slow("dense", 2), slow("experts", 1)]
)
def test_the_weights_stay_packed_and_are_exactly_those_of_the_spec(
    model, tp_size, layout, tmp_path
):
    """Two ranks cut the groups of 128, and the rows that have one scale."""
    made = checkpoint(MODELS[model], layout)
    packed = assert_holds(made, made.save(tmp_path), tp_size)
    assert "layers.1.self_attn.o_proj.weight" in packed
    assert "lm_head.weight" not in packed
    if model == "experts":
        assert "mtp.layers.0.mlp.switch_mlp.down_proj.weight" in packed


_QUICK = [("dense", "gptq")]


@pytest.mark.parametrize(
    ("model", "layout", "tp_size"),
    [
        *((*case, 1) for case in _QUICK),
        *(slow(m, layout, 1) for m in MODELS for layout in LAYOUTS if (m, layout) not in _QUICK),
        slow("dense", "compressed-fp8-channel", 2),
        slow("experts", "fp8-block", 2),
        slow("experts", "awq", 2),
        slow("dense", "gptq-int8-channel", 2),
    ],
)
def test_logits_match_transformers(model, layout, tp_size, tmp_path):
    folder = checkpoint(MODELS[model], layout).save(tmp_path)
    ours = last_logits(load_engine("jax", folder, tp_size=tp_size)[0])
    np.testing.assert_allclose(ours, GOLDEN[f"{model} {layout}"][[0, 2, 3]], atol=1e-3)


@pytest.mark.parametrize(
    ("model", "layout", "tp_size"),
    [
        ("dense", "fp8-tensor", 1),
        slow("dense", "compressed-fp8-channel", 2),
        slow("experts", "fp8-tensor", 1),
    ],
)
def test_mlx_holds_fp8_that_is_scaled_by_row_or_matrix(model, layout, tp_size, tmp_path):
    folder = checkpoint(MODELS[model], layout).save(tmp_path)
    ours = last_logits(load_engine("mlx", folder, tp_size=tp_size)[0])
    np.testing.assert_allclose(ours, GOLDEN[f"{model} {layout}"][[0, 2, 3]], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fp8-block", "awq"])
def test_bfloat16_strays_about_as_far_as_it_does_unpacked(layout, tmp_path):
    made = checkpoint(MODELS["dense"], layout)
    expected = GOLDEN[f"dense {layout}"][[0, 2, 3]]
    packed, plain = (
        np.abs(last_logits(load_engine("jax", folder, "bfloat16")[0]) - expected).max()
        for folder in (made.save(tmp_path / "packed"), made.save_plain(tmp_path / "plain"))
    )
    assert packed < 2 * plain


@pytest.mark.slow
def test_a_packed_head_drafts_what_it_does_dequantised(tmp_path):
    made = checkpoint(MODELS["experts"], "fp8-block")
    drafts = []
    for folder in (made.save(tmp_path / "packed"), made.save_plain(tmp_path / "plain")):
        engine, _ = load_engine("jax", folder, mtp=True)
        engine.start(0, engine.open(None, 0, 99), None, RAW, TOKENS, [])
        feed(engine, 0, TOKENS)
        drafts.append(engine.draft({0: 7})[0])
    assert drafts[0] == drafts[1] and len(set(drafts[0])) > 1


@pytest.mark.parametrize("layout", ["fp8-block", "gptq"])
def test_the_files_say_what_is_packed_whatever_the_config_does(layout, tmp_path):
    made = checkpoint(MODELS["experts"], layout, unpacked=r"attn\.[qkvo]_|embed_tokens|mtp\.")
    packed = assert_holds(made, made.save(tmp_path))
    assert {"lm_head.weight", "layers.0.linear_attn.in_proj_a.weight"} <= packed
    assert not [name for name in packed if "self_attn" in name or name.startswith("mtp.")]


@pytest.mark.parametrize("layout", ["fp8-block", "awq"])
def test_a_head_in_a_file_of_its_own_replaces_a_packed_one(layout, tmp_path):
    made = checkpoint(MODELS["experts"], layout)
    head = {name: 2 * tensor for name, tensor in made.plain.items() if name.startswith("mtp.")}
    head_file = save_model(tmp_path / "head", {}, head) / "model.safetensors"
    sharding, weights = load(made.save(tmp_path), more_files=[head_file])
    name = "mtp.layers.0.self_attn.q_proj.weight"
    np.testing.assert_array_equal(weights[name], head[name])
    assert name not in sharding.spec.packings


def test_fp8_experts_in_one_tensor(tmp_path):
    made = checkpoint(MODELS["experts"], "fp8-block")
    folder = save_model(tmp_path, made.config, with_joined_experts(made.stored))
    assert "layers.0.mlp.switch_mlp.up_proj.weight" in assert_holds(made, folder)

    made = checkpoint(MODELS["experts"] | {"moe_intermediate_size": 96}, "fp8-block")
    with pytest.raises(StartupError, match="blocks that span two projections"):
        load(save_model(tmp_path, made.config, with_joined_experts(made.stored)))


def test_joined_experts_are_read_once(monkeypatch, tmp_path):
    made = checkpoint(MODELS["experts"], "fp8-block")
    reads = Counter()

    def counted(stored):
        reads[stored.name] += 1
        return read_tensor(stored)

    monkeypatch.setattr(gpu_formats, "read_tensor", counted)
    load(save_model(tmp_path, made.config, with_joined_experts(made.stored)))
    assert reads["model.layers.0.mlp.experts.gate_up_proj"] == 1


def test_the_zero_points_that_early_compressed_tensors_left_unpacked(tmp_path):
    made = checkpoint(MODELS["dense"], "compressed-int4-asymmetric")
    words = made.stored[f"{DOWN}.weight_zero_point"]
    levels = np.stack([(words >> shift) & 15 for shift in range(0, 32, 4)], axis=1)
    made.stored[f"{DOWN}.weight_zero_point"] = (levels.reshape(256, -1) - 8).astype(np.int8)
    assert_holds(made, made.save(tmp_path))


@pytest.mark.parametrize(
    ("layout", "part", "change", "cause"),
    [
        ("gptq", "g_idx", np.flip, "GPTQ quantisation with act-order (g_idx) is not supported"),
        ("compressed-int4", "weight_g_idx", lambda _: np.arange(320) % 10, "act-order"),
        ("compressed-int4-asymmetric", "weight_zero_point", None, "lack"),
        ("awq", "qzeros", None, "lack layers.0.mlp.down_proj.qzeros"),
        ("awq", "qweight", np.transpose, "qweight has shape (32, 320)"),
        ("gptq", "scales", lambda scales: scales[:2], "implies (3, 256)"),
        ("fp8-block", "weight_scale_inv", None, "lack layers.0.mlp.down_proj.weight_scale_inv"),
        ("fp8-block", "weight_scale_inv", np.transpose, "implies (2, 3)"),
        ("fp8-block", "weight", lambda values: values.view(np.int8), "implies float8_e4m3fn"),
        ("compressed-fp8-channel", "weight_scale", lambda scales: scales[:2], "implies (256, 1)"),
    ],
)
def test_files_that_their_config_misdescribes_are_refused(layout, part, change, cause, tmp_path):
    made = checkpoint(MODELS["dense"], layout)
    original = made.stored.pop(f"{DOWN}.{part}", None)
    if change:
        made.stored[f"{DOWN}.{part}"] = change(original)
    with pytest.raises(StartupError, match=re.escape(cause)):
        load(made.save(tmp_path))


@pytest.mark.parametrize("layout", ["fp8-block", "gptq", "compressed-int4"])
def test_packed_files_under_a_plain_config_are_refused(layout, tmp_path):
    stored = checkpoint(MODELS["dense"], layout).stored
    with pytest.raises(StartupError, match=r"config\.json does not declare"):
        load(save_model(tmp_path, MODELS["dense"], stored))


def test_experts_that_are_not_packed_alike_are_refused(tmp_path):
    made = checkpoint(MODELS["experts"], "fp8-block", unpacked=rf"{USUALLY_PLAIN}|experts\.1\.")
    with pytest.raises(StartupError, match="the other experts differ"):
        load(made.save(tmp_path))


def test_a_degree_that_leaves_less_than_a_small_group_is_refused(tmp_path):
    narrow = checkpoint(MODELS["dense"] | {"intermediate_size": 64}, "awq")
    with pytest.raises(StartupError, match="would cut the quantised groups"):
        load(narrow.save(tmp_path), tp_size=4)
