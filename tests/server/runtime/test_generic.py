"""Architectures that only mlx-lm's own code runs, as small random models, over HTTP."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache
from mlx_lm.utils import load_model

from tests.support.configs import CONFIG_GPT_OSS_20B
from tests.support.engine_checks import converted
from tests.support.generic_cases import slow_unless
from tests.support.generic_models import GENERIC_MODELS
from tests.support.models import HYBRID
from tests.support.random_models import REQUEST, SMALL, random_model
from tests.support.serving import reply_of, serving, system, user
from tests.support.turns import GO, forget_states, logprobs, reminded
from twinkv_common.errors import StartupError
from twinkv_common.model.sizing import size_for
from twinkv_mlx.device import POOL_BYTES
from twinkv_server.commands.probe.matrix import Probe, table
from twinkv_server.disk.binding import precision
from twinkv_server.runtime.backends import select_backend
from twinkv_server.runtime.capacity import choose_limits
from twinkv_server.runtime.startup import find_model
from twinkv_server.settings import Settings

CONFIGS = GENERIC_MODELS | {
    "deepseek_v41": {
        "head_dim": 24,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "o_groups": 2,
        "o_lora_rank": 16,
        "moe_intermediate_size": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
        "compress_ratios": [0, 2, 2, 1],
        "kv_source_layer_ids": [1, 3],
        "index_source_layer_ids": [1, 3],
        "index_n_heads": 8,
        "index_head_dim": 24,
        "index_topk": 64,
    },
}
QUICK = ("gemma", "olmo3", "mamba", "deepseek_v41")


@pytest.fixture(scope="module", params=[slow_unless(name in QUICK, name) for name in CONFIGS])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generic") / "model"
    return random_model(folder, request.param, CONFIGS[request.param])


def assert_agrees_with_stock_mlx_lm(server, folder):
    tokens = list(range(300, 340))
    ours = server.client.completions.create(
        model="", prompt=tokens, max_tokens=1, logprobs=1, temperature=0
    )
    logits = load_model(folder)[0](mx.array([tokens]))[0, -1]
    best = (logits - mx.logsumexp(logits)).max().item()
    assert ours.choices[0].logprobs.token_logprobs == [pytest.approx(best, abs=1e-3)]


def test_warm_equals_cold_and_stock_mlx_lm(folder, caplog):
    opening = system("Thank you. " * 8)
    with serving(folder, "--backend", "mlx") as server:
        first = server.chat(opening, reminded("Hello.", "Be brief."), **REQUEST)
        requests = [(opening, user("Hello."), reply_of(first), GO), (opening, GO)]
        warm = [server.chat(*request, **REQUEST) for request in requests]
        assert warm[0].twinkv["match"] == "visible-prefix" and warm[0].twinkv["prefilled"] <= 20
        assert warm[1].twinkv["cached"] > 20
        for request, served in zip(requests, warm, strict=True):
            forget_states(server)
            cold = server.chat(*request, **REQUEST)
            assert cold.twinkv["match"] == "miss" and logprobs(cold) == logprobs(served) != []
        assert_agrees_with_stock_mlx_lm(server, folder)
    assert (
        "this model runs on mlx-lm's own code, so it lacks speculation, slide, tensor parallelism,"
        " and batching of requests"
    ) in caplog.text
    assert "is not supported by twinkv's own mlx code" in caplog.text


ON_DISK = ("--backend", "mlx", "--disk-cache", "1GiB")
LONG = system("Thank you. " * 70)  # more than one file's worth of tokens


def first_turn(server):
    """Returns the next request, which has lost its reminder."""
    first = server.chat(LONG, reminded("Hello.", "Be brief."), **REQUEST)
    return LONG, user("Hello."), reply_of(first), GO


@pytest.mark.slow
@pytest.mark.parametrize("name", GENERIC_MODELS)
def test_a_conversation_comes_back_from_disk(cache, tmp_path, name):
    folder = random_model(tmp_path / "model", name, CONFIGS[name])
    with serving(folder, *ON_DISK, "--dtype", "bfloat16") as server:
        request = first_turn(server)
    with serving(folder, *ON_DISK, "--dtype", "bfloat16") as server:
        restored = server.chat(*request, **REQUEST)
    assert restored.twinkv["restored"] > 256 and restored.twinkv["prefilled"] <= 20
    with serving(folder, "--backend", "mlx", "--dtype", "bfloat16") as server:
        assert logprobs(server.chat(*first_turn(server), **REQUEST)) == logprobs(restored) != []


def test_saved_states_are_bound_to_the_code_that_computed_them(tmp_path, monkeypatch):
    """A branch of mlx-lm has the version of a release."""
    folder = random_model(tmp_path / "model", "gemma", CONFIGS["gemma"])
    backend = select_backend("mlx", tmp_path)

    def key(**changes):
        spec = find_model(Settings(model=str(folder)), backend).spec
        return precision(replace(spec, **changes), size_for(spec, backend.device, 1), "")

    keys = [key(generic=None), key()]
    monkeypatch.setattr(mlx_lm, "__version__", "99")
    keys.append(key())
    copy = shutil.copytree(Path(mlx_lm.__file__).parent / "models", tmp_path / "branch" / "models")
    monkeypatch.setattr(mlx_lm, "__file__", str(copy.parent / "__init__.py"))
    assert key() == keys[-1]
    with (copy / "cache.py").open("a") as source:
        source.write("KVCache.step = 128\n")
    assert len({*keys, key()}) == 4


@pytest.mark.slow
def test_a_cache_that_holds_the_whole_context_is_not_saved(cache, tmp_path, caplog):
    folder = random_model(tmp_path / "model", "deepseek_v41", CONFIGS["deepseek_v41"])
    with serving(folder, *ON_DISK) as server:
        assert server.service.limits.lookahead and not server.service.limits.archives
    assert "goes without the disk cache, as its LayerCache grows with the context" in caplog.text


@pytest.mark.slow
def test_a_cache_of_unknown_things_is_neither_saved_nor_run_ahead(
    cache, tmp_path, caplog, monkeypatch
):
    class Odd(ArraysCache):
        def __init__(self, size):
            super().__init__(size)
            self.seen = set()

    monkeypatch.setattr("mlx_lm.models.mamba.ArraysCache", Odd)
    folder = random_model(tmp_path / "model", "mamba", CONFIGS["mamba"])
    with serving(folder, *ON_DISK) as server:
        assert not server.service.limits.lookahead and not server.service.limits.archives
        assert_agrees_with_stock_mlx_lm(server, folder)
    assert "goes without lookahead and the disk cache, as its Odd holds more than" in caplog.text


@pytest.mark.parametrize("kind", [KVCache, RotatingKVCache])
def test_a_cache_that_does_not_count_tokens_is_never_taken_back(tmp_path, monkeypatch, kind):
    update = kind.update_and_fetch

    def skip_a_slot(self, keys, values):
        fetched = update(self, keys, values)
        self.offset += self.offset > keys.shape[2]
        return fetched

    monkeypatch.setattr(kind, "update_and_fetch", skip_a_slot)
    settings = Settings(model=str(random_model(tmp_path / "model", "olmo3", CONFIGS["olmo3"])))
    backend = select_backend("mlx", tmp_path)
    if kind is KVCache:
        with pytest.raises(StartupError, match="one entry for each token"):
            find_model(settings, backend)
    else:
        assert not choose_limits(settings, backend, find_model(settings, backend).spec).lookahead


@pytest.mark.slow
def test_the_step_that_ran_past_the_end_of_a_reply_leaves_no_trace(folder):
    with serving(folder, "--backend", "mlx") as server:
        sample, dropped = server.engine.sample, []
        server.engine.sample = lambda masks, lanes: (dropped.extend(lanes), sample(masks, lanes))
        end = max(server.service.model.stop_tokens)
        bias = {str(end): 98, "400": 100, "401": 100}
        first = server.chat(LONG, GO, logit_bias=bias, temperature=2, seed=1)
        assert dropped and first.choices[0].finish_reason == "stop"
        request = LONG, GO, reply_of(first), GO
        warm = server.chat(*request, **REQUEST)
        assert warm.twinkv["prefilled"] <= 20
        forget_states(server)
        assert logprobs(server.chat(*request, **REQUEST)) == logprobs(warm)


@pytest.mark.parametrize("bits", [4, 6])
def test_a_conversion_of_gemma_3_is_not_generic(bits, tmp_path):
    """This one has an output matrix of its own, which its config does not mention."""
    options = {"sliding_window": 8, "sliding_window_pattern": 2}
    plain = random_model(tmp_path / "plain", "gemma3_text", options)
    packed = shutil.copytree(plain, tmp_path / "packed")
    converted(plain, packed, bits)
    with serving(packed, "--backend", "mlx") as server:
        assert not server.service.model.spec.generic
        assert_agrees_with_stock_mlx_lm(server, packed)


def test_rebuild_goes_on_past_the_context(folder):
    with serving(folder, "--backend", "mlx", "--ctx", 128, "--context-shift", "rebuild") as server:
        history = [system("Hello.")]
        for _ in range(12):
            history.append(user("Thank you. Go on."))
            turn = server.chat(*history, **REQUEST)
            history.append(reply_of(turn))
        forget_states(server)
        assert turn.twinkv["dropped"]
        assert logprobs(server.chat(*history[:-1], **REQUEST)) == logprobs(turn)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["jax"], "--backend mlx"),
        (["mlx", "--speculate", "ngram"], "cannot do --speculate"),
    ],
)
def test_what_it_cannot_do_stops_start_up(folder, flags, cause):
    with pytest.raises(StartupError, match=cause), serving(folder, "--backend", *flags):
        pass


def test_a_model_is_sized_before_its_weights_are_there(tmp_path):
    config = SMALL | CONFIGS["olmo3"] | {"model_type": "olmo3"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = find_model(Settings(model=str(tmp_path)), select_backend("mlx", tmp_path)).spec
    assert spec.generic and spec.vocab == 832
    assert spec.token_bytes(2) == 2 * 2 * 2 * 8 * 2  # two of the layers keep every token
    assert spec.checkpoint_bytes(2) > 0


@pytest.mark.slow
def test_the_trained_hybrid_passes_the_probe_on_the_generic_path(tmp_path):
    folder = shutil.copytree(HYBRID, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    # Only mlx-lm has this type, and at a factor of 1 it is the plain rotation.
    config["text_config"]["rope_parameters"] |= {"rope_type": "deepseek_yarn", "factor": 1.0}
    (folder / "config.json").write_text(json.dumps(config))
    settings = Settings(model=str(folder), speculate="ngram")
    result = Probe(settings, select_backend("mlx", tmp_path), branches=2).run()
    assert (result.verdict, result.settings["speculate"]) == ("passed", "off"), table(result)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_recurrent_state_is_sized_at_its_real_bytes(dtype, tmp_path):
    folder = random_model(tmp_path / "model", "mamba", CONFIGS["mamba"])
    with serving(folder, "--backend", "mlx", "--dtype", dtype) as server:
        server.chat(user("Hello."), **REQUEST)
        declared = server.service.model.spec.checkpoint_bytes(server.service.limits.itemsize)
        assert {saved.nbytes for saved in server.engine._checkpoints.values()} == {declared}
        assert mx.set_cache_limit(POOL_BYTES) == POOL_BYTES  # it returns the limit before


def test_a_config_that_mlx_lm_loads_and_cannot_run_is_refused_in_one_line(tmp_path):
    config = CONFIG_GPT_OSS_20B | {"num_hidden_layers": 2, "quantization_config": None}
    config["rope_scaling"] = {"rope_type": "dynamic", "factor": 2.0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=r"rope_type.*mlx-lm cannot run this model"):
        find_model(Settings(model=str(tmp_path)), select_backend("mlx", tmp_path))
