"""Hopper's products with packed weights and with experts, in the interpreter, against NumPy."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.configs import CONFIG_35B, CONFIG_GPT_OSS_20B
from twinkv_common.model.families import read_config
from twinkv_common.model.formats import AWQ, FP8, GPTQ, MXFP4, MXFP8, WHOLE_ROW
from twinkv_common.model.layers import ClampedSwiglu
from twinkv_common.model.quantization import Packing, Quantization
from twinkv_jax.kernels import Kernels
from twinkv_jax.kernels.cuda import grouped_matmul, packed_matmul, product
from twinkv_jax.kernels.cuda.product_trial import (
    random_biases,
    random_matrix,
    random_mlp,
    random_tokens,
)
from twinkv_jax.kernels.mlp import ACTIVATIONS, activation_function
from twinkv_jax.weights.packed import Fp4, Fp8, Packed

HOPPER = Kernels(False, 128, hopper=frozenset({"packed_matmul", "grouped_matmul"}), interpret=True)
FOUR_BITS = Packing(4)
BLOCK_FP8 = Packing(8, 128, FP8)
FP4 = Packing(4, 32, MXFP4)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def rounded(array):
    return np.asarray(array).astype(jnp.bfloat16).astype(np.float64)


def dense(matrix):
    """The weights as the tensor cores get them."""
    if isinstance(matrix, Fp4):
        pairs = np.asarray(matrix.words).view(np.uint8)
        codes = np.stack([pairs % 16, pairs // 16], -1).reshape(*pairs.shape[:-1], -1)
        scales = np.asarray(matrix.scales).view(jnp.float8_e8m0fnu).astype(np.float64)
        return codes.view(jnp.float4_e2m1fn).astype(np.float64) * scales.repeat(32, -1)
    if isinstance(matrix, Fp8):
        levels, biases = np.asarray(matrix.values), np.zeros(matrix.scales.shape)
    elif isinstance(matrix, Packed):
        levels, biases = np.asarray(matrix.words).view(np.uint8), matrix.biases
        if matrix.bits == 4:
            levels = np.stack([levels % 16, levels // 16], -1).reshape(*levels.shape[:-1], -1)
    else:
        return rounded(matrix)
    group = levels.shape[-1] // matrix.scales.shape[-1]
    scales = np.asarray(matrix.scales, np.float64).repeat(group, -1)
    biases = np.asarray(biases, np.float64).repeat(group, -1)
    return rounded(levels.astype(np.float64) * scales + biases)


def hidden_units(x, gate, up):
    gates = x @ gate.T
    return gates / (1 + np.exp(-gates)) * (x @ up.T)


def assert_rounds_to(ours, expected):
    np.testing.assert_allclose(rounded(ours), expected, rtol=2**-7, atol=0.01)


@pytest.mark.parametrize(
    ("packing", "tokens", "outputs", "inputs"),
    [
        (FOUR_BITS, 1, 128, 1024),
        (BLOCK_FP8, 9, 64, 1536),
        (Packing(8, 32), 130, 64, 384),
        slow(Packing(4, 32), 8, 64, 64),
        slow(Packing(4, 128, AWQ), 33, 192, 640),
        slow(Packing(4, WHOLE_ROW, AWQ), 4, 64, 2816),
        slow(Packing(8, 128, GPTQ), 32, 128, 2048),
        slow(Packing(8, WHOLE_ROW, FP8), 5, 64, 192),
        slow(Packing(8, 32, MXFP8), 5, 64, 192),
        slow(FP4, 5, 64, 2880),
        slow(FP4, 130, 128, 512),
        slow(FOUR_BITS, 3, 64, 2112),
        slow(BLOCK_FP8, 33, 64, 576),
        slow(FOUR_BITS, 2304, 1024, 128),
    ],
)
def test_a_packed_product(packing, tokens, outputs, inputs):
    x, matrix = random_tokens(tokens, inputs), random_matrix((outputs, inputs), packing, seed=0)
    assert packed_matmul.serves(matrix)
    np.testing.assert_allclose(HOPPER.matmul(x, matrix), rounded(x) @ dense(matrix).T, atol=2e-3)


@pytest.mark.parametrize(("packing", "tokens"), [(FOUR_BITS, 3), slow(BLOCK_FP8, 40)])
def test_a_packed_mlp(packing, tokens):
    x, matrices = random_tokens(tokens, 768), random_mlp(768, 128, packing)
    gate, up, down = map(dense, matrices[:3])
    expected = rounded(hidden_units(rounded(x), gate, up)) @ down.T
    assert_rounds_to(HOPPER.mlp(x, matrices, ACTIVATIONS["silu"]), expected)


def test_other_matrices_are_left_to_xla():
    matrix = random_matrix((64, 128), FOUR_BITS, seed=0)
    assert not packed_matmul.serves(random_matrix((64, 128), None, seed=0))
    assert not packed_matmul.serves(random_matrix((48, 128), FOUR_BITS, seed=0))
    assert not packed_matmul.serves(random_matrix((64, 96), Packing(4, 32), seed=0))
    assert not packed_matmul.serves(replace(matrix, dtype="float32"))
    assert not packed_matmul.serves(matrix, random_matrix((64, 128), Packing(8), seed=0))


def test_few_outputs_are_split_among_enough_blocks():
    down = jax.eval_shape(
        lambda: Fp8(jnp.zeros((5120, 17408), jnp.float8_e4m3fn), jnp.zeros((5120, 136)))
    )
    for tile_size in product.TILE_SIZES:
        plan = product.plan_for([down], tiles=1, tile_size=tile_size, may_split=True)
        assert plan.bands * plan.splits >= product.PROCESSORS


# The experts that each token chooses, among 6.
CHOICES = {
    "one token": [[4, 1]],
    "shared experts": [[4, 1], [1, 0], [0, 4]],
    "a second tile": [[1, 3]] * 8 + [[3, 4], [0, 3]],
    "the last expert": [[5, 0]] * 9,
    "many tokens": [[token % 3, 3 + token % 7 // 6] for token in range(170)],
}


@pytest.mark.parametrize("kernels", [HOPPER, Kernels(False, 128)], ids=["hopper", "xla"])
@pytest.mark.parametrize(
    ("packing", "case"),
    [
        (FOUR_BITS, "shared experts"),
        slow(None, "a second tile"),
        slow(BLOCK_FP8, "one token"),
        slow(Packing(8, 32), "the last expert"),
        slow(BLOCK_FP8, "many tokens"),
        slow(None, "many tokens"),
    ],
)
def test_experts_read_only_those_that_are_chosen(kernels, packing, case):
    chosen = np.array(CHOICES[case], np.int32)
    x = random_tokens(len(chosen), 128)
    stacks = random_mlp(128, 128, packing, stack=(6,))
    assert grouped_matmul.serves(stacks)
    gate, up, down = map(dense, stacks[:3])
    expected = [
        [rounded(hidden_units(token, gate[each], up[each])) @ down[each].T for each in experts]
        for token, experts in zip(rounded(x), chosen, strict=True)
    ]

    def spoil(part):
        is_chosen = np.isin(np.arange(6), chosen)[:, None, None]
        return part if part.dtype == jnp.uint32 else jnp.where(is_chosen, part, jnp.nan)

    ours = kernels.experts(x, jnp.array(chosen), jax.tree.map(spoil, stacks), ACTIVATIONS["silu"])
    if kernels.interpret:
        assert_rounds_to(ours, np.array(expected))
    else:  # it does not round the same values
        np.testing.assert_allclose(ours, expected, atol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [HOPPER, Kernels(False, 128)], ids=["hopper", "xla"])
@pytest.mark.parametrize("case", ["shared experts", "a second tile"])
def test_fp4_experts_with_biases_and_a_clamp(kernels, case):
    chosen = np.array(CHOICES[case], np.int32)
    x = random_tokens(len(chosen), 192)
    stacks = random_mlp(192, 128, FP4, stack=(6,))._replace(biases=random_biases(6, 128))
    assert grouped_matmul.serves(stacks)
    gate, up, down = (dense(stack)[chosen] for stack in stacks[:3])
    gate_bias, up_bias = (np.asarray(bias)[chosen] for bias in stacks.biases)
    gates = np.minimum(np.einsum("tw,tauw->tau", rounded(x), gate) + gate_bias, 1.5)
    ups = np.clip(np.einsum("tw,tauw->tau", rounded(x), up) + up_bias, -1.5, 1.5)
    hidden = gates / (1 + np.exp(-1.702 * gates)) * (ups + 1)

    activation = activation_function(ClampedSwiglu(limit=1.5, alpha=1.702, up_offset=1))
    ours = kernels.experts(x, jnp.array(chosen), stacks, activation)
    assert_rounds_to(ours, np.einsum("tau,tawu->taw", rounded(hidden), down))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [packed_matmul, grouped_matmul])
def test_the_trial_passes_and_covers_each_size_of_tile(kernel, monkeypatch):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64}
    spec = read_config(CONFIG_35B | {"text_config": CONFIG_35B["text_config"] | sizes})
    spec = replace(spec, quantization=Quantization(FOUR_BITS))
    tile_sizes = set()
    multiply = product.multiply

    def recording(x, matrices, plan, **options):
        tile_sizes.add(plan.tile_size)
        return multiply(x, matrices, plan, **options)

    monkeypatch.setattr(product, "multiply", recording)
    for ours, expected, tolerance in kernel.trial(spec, "bfloat16", interpret=True):
        np.testing.assert_allclose(rounded(ours), expected, atol=tolerance)
    assert tile_sizes == set(product.TILE_SIZES)
    assert not kernel.trial(spec, "float32", interpret=True)


@pytest.mark.slow
def test_gpt_oss_tries_its_experts_with_biases_and_no_dense_product(monkeypatch):
    spec = read_config(CONFIG_GPT_OSS_20B | {"hidden_size": 64, "intermediate_size": 64})
    assert not packed_matmul.trial(spec, "bfloat16", interpret=True)
    tried = []
    run_experts = grouped_matmul.run_experts

    def recording(x, chosen, stacks, *rest, **options):
        tried.append(stacks)
        return run_experts(x, chosen, stacks, *rest, **options)

    monkeypatch.setattr(grouped_matmul, "run_experts", recording)
    monkeypatch.setattr(grouped_matmul, "token_counts", lambda *_: [2])
    [(ours, expected, tolerance)] = grouped_matmul.trial(spec, "bfloat16", interpret=True)
    np.testing.assert_allclose(rounded(ours), expected, atol=tolerance)
    assert isinstance(tried[0].gate, Fp4) and tried[0].biases
