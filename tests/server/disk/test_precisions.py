"""States in 8 bits and in float16 come back from disk, and only to a server of that precision."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.models import FIXTURES, HYBRID
from tests.support.serving import reply_of, serving, system, user
from tests.support.turns import GO, reminded
from twinkv_common.model.families import read_config
from twinkv_common.model.packed_kv import with_packed_kv
from twinkv_common.model.sizing import Device, size_for
from twinkv_server.disk.binding import precision
from twinkv_server.model_files import ModelFiles

ON = ("--disk-cache", "1GiB")
PACKED = ("--kv-bits", 8)


def first_turn(server):
    """Returns the next request, which has lost its reminder."""
    opening = system("You are a careful agent, and answer in few words.")
    reply = reply_of(server.chat(opening, reminded("Hello.", "Be brief."), max_tokens=4))
    return [opening, user("Hello."), reply, GO]


def next_turn(server, request):
    """The report, and the logprobs of the first token's likeliest choices."""
    response = server.chat(*request, max_tokens=1, logprobs=True, top_logprobs=5)
    [token] = response.choices[0].logprobs.content
    return response.twinkv, [choice.logprob for choice in token.top_logprobs]


def saved_types(cache):
    return {
        name: array.dtype
        for path in cache.rglob("kv-*.safetensors")
        for name, array in load_file(path).items()
    }


def assert_resumes(cache, *, saver, reader, flags, types, tolerance):
    flags = (HYBRID, "--parallel", 1, "--speculate", "mtp", *flags)
    with serving(*flags, "--backend", saver, *ON) as server:
        request = first_turn(server)
    assert saved_types(cache) == types
    with serving(*flags, "--backend", reader, *ON) as server:
        report, resumed = next_turn(server, request)
    assert report["restored"] > 50 and report["prefilled"] <= 20
    with serving(*flags, "--backend", "mlx") as server:
        _, unbroken = next_turn(server, first_turn(server))
    np.testing.assert_allclose(resumed, unbroken, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("saver", "reader"), [("jax", "mlx"), ("mlx", "jax")])
def test_8_bit_kv_resumes_on_the_other_engine(cache, saver, reader):
    flags = ("--dtype", "float32", *PACKED)
    types = {"kv": np.uint8, "kv_scales": np.float32}
    assert_resumes(cache, saver=saver, reader=reader, flags=flags, types=types, tolerance=5e-3)


@pytest.mark.parametrize(
    ("packed", "types"),
    [
        pytest.param((), {"kv": np.float16}, marks=pytest.mark.slow),
        (PACKED, {"kv": np.uint8, "kv_scales": np.float16}),
    ],
)
def test_float16_resumes_exactly(cache, packed, types):
    flags = ("--dtype", "float16", *packed)
    assert_resumes(cache, saver="mlx", reader="mlx", flags=flags, types=types, tolerance=0)


def test_each_precision_has_a_key_of_its_own():
    """Released versions wrote the first."""
    spec = replace(ModelFiles.find(str(HYBRID)).spec, mtp=True)
    offset_head = replace(spec.mtp_head, offset_in_files=frozenset({"norm.weight"}))

    def key(spec, dtype):
        return precision(spec, size_for(spec, Device("cpu", "", 2**34), 1, dtype), "any device")

    assert key(spec, "bfloat16") == "bfloat16, mtp"
    assert key(spec, "float16") == "float16, mtp"
    assert key(with_packed_kv(spec), "bfloat16") == "bfloat16, 8-bit KV, mtp"
    assert key(replace(spec, mtp_head=offset_head), "float32") == "float32, mtp, head with offsets"


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"rope_traditional": False}, "bfloat16"),
        ({"rope_parameters": YARN}, "bfloat16"),
        ({"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0}}, "bfloat16"),
        ({"rope_parameters": YARN | {"mscale": 0.7, "attention_factor": 1.2}}, "bfloat16"),
        ({"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}, "bfloat16, mscale"),
        ({"rope_traditional": True}, "bfloat16, rope_traditional"),
    ],
)
def test_a_rotation_changes_the_key_only_if_saved_states_may_lack_it(change, key):
    """Released versions wrote "bfloat16" for all of these, and computed the last two wrongly."""
    config = json.loads((FIXTURES / "golden" / "llama" / "config.json").read_text())
    spec = read_config(config | change)
    assert precision(spec, size_for(spec, Device("cpu", "", 2**34), 1, "bfloat16"), "") == key
