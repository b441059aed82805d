"""Each engine's router, against NumPy."""

from dataclasses import replace

import jax
import mlx.core as mx
import numpy as np
import pytest

from twinkv_common.model.layers import Experts, Router
from twinkv_jax.kernels import Kernels
from twinkv_jax.layers import router as jax_router
from twinkv_mlx.layers import router as mlx_router
from twinkv_mlx.weights.modules import LoadedWeight, Weights

DEEPSEEK = Router(scoring="sqrtsoftplus", renormalised=True, scale=1.5, float32=True)
ROUTERS = {
    "softmax": Router(),
    "softmax of the chosen": Router(scoring="softmax_of_chosen", bias=True),
    "sigmoid": replace(DEEPSEEK, scoring="sigmoid", selection_bias=True),
    "hashed": replace(DEEPSEEK, hashed_vocab=9),
}
TOKENS = np.array([3, 0, 8, 3, 5], np.int32)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def experts_with(router):
    return Experts(width=16, count=8, active=3, units=4, router=router)


def on_jax(router, tensors, x):
    def choose(tensors, x):
        spec, kernels = experts_with(router), Kernels(False, 128)
        return jax_router.choose(spec, kernels, tensors, x[None], TOKENS[None])

    return jax.jit(choose)(tensors, x)


def on_mlx(router, tensors, x, dtype=mx.float32):
    loaded = {
        name: LoadedWeight(tensor.shape, {"weight": mx.array(tensor)}, None)
        for name, tensor in tensors.items()
    }
    built = mlx_router.Router(experts_with(router), Weights(loaded, dtype))
    experts, weights = built(mx.array(x, dtype)[None], mx.array(TOKENS))
    assert weights.dtype == dtype
    return np.array(experts[0]), np.array(weights[0].astype(mx.float32))


def random_tensors(router, rng):
    tensors = {}
    for name, weight in router.weights(width=16, count=8, active=3).items():
        tensors[name] = rng.normal(0, 0.5, weight.shape).astype(np.float32)
        if weight.role == "indices":
            tensors[name] = rng.random((9, 8)).argsort()[:, :3].astype(np.int32)
    return tensors


def by_expert(experts, weights):
    table = np.zeros((len(TOKENS), 8))
    np.put_along_axis(table, np.asarray(experts), np.asarray(weights), -1)
    return table


def expected_weights(router, tensors, x):
    logits = x @ tensors["mlp.gate.weight"].T.astype(np.float64) + tensors.get("mlp.gate.bias", 0)
    scores = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    if router.scoring == "sigmoid":
        scores = 1 / (1 + np.exp(-logits))
    if router.scoring == "sqrtsoftplus":
        scores = np.sqrt(np.log1p(np.exp(logits)))
    experts = (scores + tensors.get("mlp.gate.e_score_correction_bias", 0)).argsort()[:, -3:]
    if router.hashed_vocab:
        experts = tensors["mlp.gate.tid2eid"][TOKENS]
    weights = scores * by_expert(experts, 1)
    if router.renormalised or router.scoring == "softmax_of_chosen":
        weights /= weights.sum(-1, keepdims=True)
    return weights * router.scale


@pytest.mark.parametrize("choose", [on_mlx, slow(on_jax)])
@pytest.mark.parametrize("router", ROUTERS.values(), ids=ROUTERS)
def test_the_choice_and_its_weights(choose, router):
    rng = np.random.default_rng(0)
    tensors = random_tensors(router, rng)
    x = rng.normal(size=(len(TOKENS), 16)).astype(np.float32)
    ours = by_expert(*choose(router, tensors, x))
    np.testing.assert_allclose(ours, expected_weights(router, tensors, x), atol=1e-5)


@pytest.mark.parametrize("choose", [on_mlx, slow(on_jax)])
def test_scores_that_all_underflow_give_no_nan(choose):
    tensors = {"mlp.gate.weight": np.full((8, 16), -20, np.float32)}
    _, weights = choose(DEEPSEEK, tensors, np.ones((len(TOKENS), 16), np.float32))
    np.testing.assert_array_equal(weights, 0)


def test_a_float32_router_tells_apart_logits_that_bfloat16_would_tie():
    rows = 1 + 1e-4 * np.array([5, 0, 7, 1, 6, 2, 3, 4], np.float32)
    tensors = {"mlp.gate.weight": rows[:, None].repeat(16, 1)}
    experts, _ = on_mlx(DEEPSEEK, tensors, np.ones((len(TOKENS), 16), np.float32), mx.bfloat16)
    assert set(experts[0]) == {0, 2, 4}
