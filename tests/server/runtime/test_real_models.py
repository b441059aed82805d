"""Real weights on both engines, over HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import BACKENDS, FIXTURES, HYBRID, source_of
from tests.support.serving import reply_of, serving, user
from tests.support.turns import GO, forget_states, logprobs, reminded

GRAMMAR = json.loads((FIXTURES / "tiny-hybrid" / "grammar.json").read_text())
CASTS = [{key: pool[n] for key, pool in GRAMMAR["pools"].items()} for n in range(4)]
SHORT = {"max_tokens": 3}


@pytest.fixture(
    scope="module",
    params=[
        ("tiny-hybrid", "jax"),
        ("tiny-hybrid", "mlx"),
        ("smollm2", "jax"),
        pytest.param(("smollm2", "mlx"), marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def server(request):
    name, backend = request.param
    with serving(
        source_of(name), "--backend", backend, "--ctx", 512, "--dtype", "float32"
    ) as server:
        yield server


@pytest.fixture(scope="module", params=BACKENDS)
def hybrid_server(request):
    with serving(HYBRID, "--backend", request.param) as server:
        yield server


def test_a_dropped_block_costs_only_the_new_message_and_equals_a_cold_run(server, own):
    first = server.chat(reminded("Hello.", "Be brief."), **SHORT, **own)
    replay, copied = (user("Hello."), reply_of(first), GO), server.engine.copied_tokens
    warm = server.chat(*replay, logprobs=True, **SHORT, **own)
    assert (warm.twinkv["match"], warm.twinkv["reason"]) == ("visible-prefix", None)
    assert warm.twinkv["prefilled"] <= 20 and warm.twinkv["hidden"] > 0
    assert server.engine.copied_tokens == copied
    forget_states(server)
    cold = server.chat(*replay, logprobs=True, **SHORT, **own)
    assert (cold.twinkv["match"], cold.usage.prompt_tokens) == ("miss", warm.usage.prompt_tokens)
    assert logprobs(cold) == logprobs(warm) != []


def test_verbatim_changed_and_unclosed_blocks(server, own):
    def turn(message):
        return server.chat(message, reply_of(first), GO, **SHORT, **own)

    first = server.chat(reminded("Hello.", "one"), **SHORT, **own)
    verbatim, changed = turn(reminded("Hello.", "one")), turn(reminded("Hello.", "one two three"))
    assert (verbatim.twinkv["match"], verbatim.twinkv["hidden"]) == ("exact-prefix", 0)
    assert verbatim.twinkv["prefilled"] <= 20
    assert "messages[0]" in changed.twinkv["reason"] and changed.twinkv["hidden"] == 0
    assert changed.usage.prompt_tokens > verbatim.usage.prompt_tokens

    first = server.chat(user("Thank you. <system-reminder>open"), **SHORT, **own)
    dropped = turn(user("Thank you.")).twinkv
    assert dropped["match"] != "visible-prefix" and dropped["hidden"] == 0


def test_four_requests_together_equal_each_alone(server):
    def ask(cast):
        return logprobs(
            server.chat(user(GRAMMAR["question"].format(**cast)), logprobs=True, max_tokens=5)
        )

    forget_states(server)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(ask, CASTS))
    for cast, result in zip(CASTS, together, strict=True):
        forget_states(server)
        assert ask(cast) == result


def test_a_seed_repeats_and_others_vary(server):
    def sample(**seed):
        bias = dict.fromkeys(map(str, range(300, 400)), 100)
        return reply_of(server.chat(GO, temperature=2, logit_bias=bias, max_tokens=6, **seed))

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample() != sample()


def test_overlapping_conversations_each_recall_their_own_facts(hybrid_server):
    def converse(cast):
        told = user(GRAMMAR["record"].format(**cast | {"animal": "pig"}))
        history = [told, reply_of(hybrid_server.chat(told))]
        for filler, _ in GRAMMAR["fillers"][:3]:
            history += [user(filler), reply_of(hybrid_server.chat(*history, user(filler)))]
        return hybrid_server.chat(*history, user("What about the pig?"))

    with ThreadPoolExecutor(4) as pool:
        for cast, response in zip(CASTS, pool.map(converse, CASTS), strict=True):
            assert reply_of(response)["content"] == GRAMMAR["answer"].format(
                **cast | {"animal": "pig"}
            )
            assert response.twinkv["prefilled"] <= 20


def test_the_model_recalls_a_dropped_block_and_sees_a_changed_one(hybrid_server, own):
    def history(cast):
        return reminded("Hello.", GRAMMAR["record"].format(**cast | {"animal": "pig"}))

    first = reply_of(hybrid_server.chat(history(CASTS[0]), **own))
    question = user("What about the pig?")
    for message, cast in ((user("Hello."), CASTS[0]), (history(CASTS[1]), CASTS[1])):
        assert (
            cast["name"] in reply_of(hybrid_server.chat(message, first, question, **own))["content"]
        )


def test_logprobs_in_both_apis(hybrid_server):
    options = {"logprobs": True, "top_logprobs": 2}
    whole = hybrid_server.chat(user("Hello."), **options).choices[0]
    chunks = [
        chunk.choices[0].logprobs
        for chunk in hybrid_server.chat(user("Hello."), stream=True, **options)
    ]
    assert [t.token for c in chunks if c for t in c.content] == [
        t.token for t in whole.logprobs.content
    ]
    assert (
        b"".join(bytes(t.bytes) for t in whole.logprobs.content).decode() == whole.message.content
    )
    best, second = whole.logprobs.content[0].top_logprobs
    assert best.logprob == whole.logprobs.content[0].logprob > second.logprob
    prompt = "<|im_start|>user\nHello.<|im_end|>\n<|im_start|>assistant\n"
    bare = hybrid_server.client.completions.create(model="x", prompt=prompt, logprobs=2).choices[0]
    assert bare.text == whole.message.content
    assert bare.logprobs.token_logprobs[0] == pytest.approx(best.logprob, abs=1e-4)
    assert bare.logprobs.text_offset[:2] == [0, len(best.token)]


def test_a_warm_server_never_compiles():
    import jax

    compiles = []

    def listen(event, *_, **__):
        compiles.extend([event] * ("compile" in event))

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with serving(HYBRID, "--backend", "jax") as server:
            assert compiles
            compiles.clear()

            def ask(words):
                text = "Hello. " * words
                first = server.chat(reminded(text, "x"), temperature=1, top_p=0.9, max_tokens=20)
                server.chat(user(text), reply_of(first), GO, logprobs=True, max_tokens=20)

            with ThreadPoolExecutor(4) as pool:
                list(pool.map(ask, [1, 4, 9, 20, 40, 90, 1, 9]))
            assert not compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
