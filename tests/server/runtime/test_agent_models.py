"""Tiny random models of the families that agents run, over HTTP on both engines.

Every prompt is far past their windows, and spans several of DeepSeek V4's groups.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest.mock import patch

import pytest

from tests.support.agent_models import AGENT_MODELS, FIRST_ADDED, FIRST_WORD, VOCAB, agent_model
from tests.support.deepseek_v4 import ASSISTANT, EOS, USER
from tests.support.generic_cases import slow_unless
from tests.support.models import BACKENDS, FIXTURES
from tests.support.serving import reply_of, serving, system, user
from tests.support.turns import GO, forget_states, logprobs, reminded
from twinkv_jax.engine import JaxEngine

FLAGS = ("--ctx", 1280, "--context-shift", "rebuild", "--speculate", "ngram", "--parallel", 2)
RULES = system("Thank you. " * 12)
REMINDED = reminded("Hello.", "Be brief.")
TOOL = {
    "type": "function",
    "function": {
        "name": "read",
        "description": "Read.",
        "parameters": {
            "type": "object",
            "properties": {"path": {"type": "string", "enum": ["a", "b"], "description": "P."}},
            "required": ["path"],
            "additionalProperties": False,
        },
    },
}
# The bias rules out control and byte tokens, so that a reply is text that replays as it came.
_NOT_WORDS = [*range(FIRST_WORD), *range(FIRST_ADDED, VOCAB)]
WORDS = {"max_tokens": 4, "logprobs": True, "logit_bias": dict.fromkeys(map(str, _NOT_WORDS), -100)}
PLAIN = WORDS | {"extra_body": {"enable_thinking": False}}
WITH_TOOLS = WORDS | {"tools": [TOOL], "extra_body": {"enable_thinking": True}}

only_v4 = pytest.mark.parametrize(
    "served",
    [slow_unless(backend == "mlx", ("deepseek_v4", backend)) for backend in BACKENDS],
    indirect=True,
    scope="module",
    ids="-".join,
)


@pytest.fixture(scope="module", autouse=True)
def compile_on_demand():
    """Start-up would compile every shape of batch, and these tests use few."""
    with patch.object(JaxEngine, "warm_up"):
        yield


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: agent_model(tmp_path_factory.mktemp(name) / "model", name))


@pytest.fixture(scope="module")
def served(request, folder_of):
    name, backend = request.param
    with serving(folder_of(name), "--backend", backend, *FLAGS) as server:
        yield server


def count(server, text):
    return len(server.service.model.tokenizer.encode(text))


def assert_equals_a_cold_run(server, messages, warm, **options):
    forget_states(server)
    cold = server.chat(*messages, **options)
    assert cold.twinkv["cached"] == 0 and cold.usage.prompt_tokens == warm.usage.prompt_tokens
    assert logprobs(cold) == logprobs(warm) != []


def forced_call(server, **options):
    """The response, and the next request as a careless client sends it."""
    response = server.chat(
        RULES,
        REMINDED,
        tools=[TOOL],
        tool_choice="required",
        parallel_tool_calls=False,
        logit_bias=WORDS["logit_bias"],
        max_tokens=200,
        extra_body={"enable_thinking": True, "thinking_token_budget": 6},
        **options,
    )
    [call] = response.choices[0].message.tool_calls
    arguments = json.loads(call.function.arguments)
    assert arguments in ({"path": "a"}, {"path": "b"})
    function = {"name": "read", "arguments": json.dumps(arguments, indent=1)}
    return response, [
        RULES,
        user("Hello."),
        {"role": "assistant", "tool_calls": [{"id": "new", "function": function}]},
        {"role": "tool", "tool_call_id": "new", "content": "42"},
    ]


def talk_until_a_shift(server):
    history = [system("Hello.")]
    for _ in range(12):
        history.append(user("Thank you. Go on. " * 20))
        turn = server.chat(*history, **PLAIN)
        if turn.twinkv["dropped"]:
            break
        history.append(reply_of(turn))
    assert turn.twinkv["shifts"] == 1
    return history, turn


def replies_with_drafts(server):
    """Three tokens are allowed, so a reply repeats itself, and some drafts are right."""
    options = PLAIN | {"max_tokens": 40, "temperature": 2, "seed": 1}
    options["logit_bias"] = dict.fromkeys(("400", "401", "402"), 100)
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda one: server.chat(RULES, one, **options), [user("Hi."), GO]))


def assert_drafts_and_company_change_nothing(server, plain):
    for reply, alone in zip(replies_with_drafts(server), replies_with_drafts(plain), strict=True):
        assert 0 < reply.twinkv["accepted"] < reply.twinkv["drafted"]
        assert logprobs(reply) == logprobs(alone) != []


def plain_server(folder):
    """It has no drafts and no disk cache, and runs one request at a time."""
    return serving(folder, "--backend", "mlx", *FLAGS, "--speculate", "off", "--parallel", 1)


@only_v4
def test_a_dropped_reminder_continues(served, own):
    first = served.chat(RULES, REMINDED, **PLAIN, **own)
    request = RULES, user("Hello."), reply_of(first), GO
    second = served.chat(*request, **PLAIN, **own)
    report = second.twinkv
    # A reply that is cut short has not yet consumed its last token.
    assert (report["match"], report["cached"]) == ("visible-prefix", first.usage.total_tokens - 1)
    assert report["prefilled"] == 1 + count(served, f"{EOS}{USER}Go on.{ASSISTANT}</think>")
    assert report["hidden"] > 20
    assert_equals_a_cold_run(served, request, second, **PLAIN, **own)


@pytest.mark.slow
@only_v4
def test_thinking_that_the_client_omits_stays_in_the_context(served, own):
    options = WORDS | {"max_tokens": 12, "extra_body": {"thinking_token_budget": 6}} | own
    first = served.chat(RULES, user("Hello."), **options)
    assert first.choices[0].message.reasoning_content and first.choices[0].message.content
    request = RULES, user("Hello."), reply_of(first), GO
    second = served.chat(*request, **options)
    assert second.twinkv["cached"] == first.usage.total_tokens - 1 and second.twinkv["hidden"] >= 6
    assert_equals_a_cold_run(served, request, second, **options)


@pytest.mark.slow
@only_v4
def test_a_replayed_call_costs_only_its_result(served, own):
    first, request = forced_call(served, **own)
    assert first.choices[0].message.reasoning_content
    second = served.chat(*request, **WITH_TOOLS, **own)
    result = f"{EOS}{USER}<tool_result>42</tool_result>{ASSISTANT}<think>"
    assert second.twinkv["prefilled"] == count(served, result)
    assert_equals_a_cold_run(served, request, second, **WITH_TOOLS, **own)


@pytest.mark.slow
@only_v4
def test_rebuild_goes_on_past_the_context(served):
    history, turn = talk_until_a_shift(served)
    assert_equals_a_cold_run(served, history, turn, **PLAIN)


@pytest.mark.slow
@only_v4
def test_drafts_and_company_change_no_reply(served, folder_of):
    with plain_server(folder_of("deepseek_v4")) as plain:
        assert_drafts_and_company_change_nothing(served, plain)


@pytest.mark.slow
def test_drafts_from_deepseeks_own_head_change_no_reply(folder_of):
    folder = folder_of("deepseek_v4")
    head = (
        "--speculate",
        "mtp",
        "--mtp-head",
        FIXTURES / "golden" / "deepseek_v4_head.safetensors",
    )
    with (
        serving(folder, "--backend", "mlx", *FLAGS, *head) as server,
        plain_server(folder) as plain,
    ):
        for reply, alone in zip(*map(replies_with_drafts, (server, plain)), strict=True):
            assert reply.twinkv["drafted"] and logprobs(reply) == logprobs(alone) != []
        assert server.service.limits.drafts_from_head


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENT_MODELS)
def test_a_tool_loop_moves_between_the_engines_by_the_disk(cache, folder_of, name):
    folder = folder_of(name)
    flags = (*FLAGS, "--disk-cache", "1GiB")
    with serving(folder, "--backend", "mlx", *flags) as server:
        called, result = forced_call(server)
        assert not server.service.model.spec.generic
    with plain_server(folder) as plain:
        forced_call(plain)
        with serving(folder, "--backend", "jax", *flags) as server:
            answered = server.chat(*result, **WITH_TOOLS)
            assert answered.twinkv["restored"] == called.usage.total_tokens - 1
            assert answered.twinkv["prefilled"] < 50 and answered.twinkv["hidden"] > 20
            assert_equals_a_cold_run(plain, result, answered, **WITH_TOOLS)
        following = [*result, answered.choices[0].message, GO]
        with serving(folder, "--backend", "mlx", *flags) as server:
            last = server.chat(*following, **WITH_TOOLS)
            assert last.twinkv["restored"] == answered.usage.total_tokens - 1
            assert_equals_a_cold_run(plain, following, last, **WITH_TOOLS)
            assert_drafts_and_company_change_nothing(server, plain)
            _, turn = talk_until_a_shift(server)
        history, _ = talk_until_a_shift(plain)
        assert_equals_a_cold_run(plain, history, turn, **PLAIN)
