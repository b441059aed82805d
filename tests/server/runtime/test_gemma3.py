"""Gemma 3 over HTTP, far past its window: every feature gives what a cold run does."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from tests.support.random_models import REQUEST, SMALL, random_model
from tests.support.serving import reply_of, serving, system, user
from tests.support.turns import GO, forget_states, logprobs, reminded
from twinkv_common.errors import StartupError
from twinkv_server.model_files import ModelFiles
from twinkv_server.runtime.model import Model

OPTIONS = {"sliding_window": 8, "sliding_window_pattern": 2}
FLAGS = ("--ctx", 128, "--context-shift", "rebuild", "--speculate", "ngram", "--parallel", 2)
RULES = system("Thank you. " * 8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("gemma") / "model", "gemma3_text", OPTIONS)


@pytest.fixture(scope="module", params=["mlx", pytest.param("jax", marks=pytest.mark.slow)])
def server(request, folder):
    with serving(folder, "--backend", request.param, *FLAGS) as server:
        assert not server.service.model.spec.generic
        yield server


def assert_equals_a_cold_run(server, messages, served, **options):
    forget_states(server)
    cold = server.chat(*messages, **REQUEST | options)
    assert cold.twinkv["match"] == "miss" and logprobs(cold) == logprobs(served) != []


def test_a_dropped_reminder_and_a_branch_are_reused(server):
    first = server.chat(RULES, reminded("Hello.", "Be brief."), **REQUEST)
    requests = [(RULES, user("Hello."), reply_of(first), GO), (RULES, GO)]
    continued, branch = (server.chat(*messages, **REQUEST) for messages in requests)
    assert continued.twinkv["match"] == "visible-prefix" and continued.twinkv["prefilled"] <= 20
    assert branch.twinkv["cached"] > 20
    assert_equals_a_cold_run(server, requests[0], continued)
    assert_equals_a_cold_run(server, requests[1], branch)


def test_rebuild_goes_on_past_the_context(server):
    history = [system("Hello.")]
    for _ in range(12):
        history.append(user("Thank you. Go on."))
        turn = server.chat(*history, **REQUEST)
        history.append(reply_of(turn))
    assert turn.twinkv["dropped"]
    assert_equals_a_cold_run(server, history[:-1], turn)


def test_drafts_and_company_change_no_reply(server, folder):
    """Three tokens are allowed, so a reply repeats itself, and some drafts are right."""
    options = {"max_tokens": 40, "logprobs": True, "temperature": 2, "seed": 1}
    options["logit_bias"] = dict.fromkeys(("400", "401", "402"), 100)
    questions = [user("Hello."), user("Thank you. Go on.")]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda question: server.chat(question, **options), questions))
    with serving(folder, "--backend", "mlx", "--speculate", "off") as plain:
        for question, reply in zip(questions, together, strict=True):
            assert 0 < reply.twinkv["accepted"] < reply.twinkv["drafted"]
            assert logprobs(reply) == logprobs(plain.chat(question, **options))


@pytest.mark.parametrize(
    ("saver", "reader"),
    [
        ("mlx", "mlx"),
        pytest.param("mlx", "jax", marks=pytest.mark.slow),
        pytest.param("jax", "mlx", marks=pytest.mark.slow),
    ],
)
def test_a_conversation_comes_back_from_disk(cache, folder, saver, reader):
    flags = (*FLAGS, "--disk-cache", "1GiB")
    with serving(folder, "--backend", saver, *flags) as server:
        first = server.chat(RULES, reminded("Hello.", "Be brief."), **REQUEST)
        messages = RULES, user("Hello."), reply_of(first), GO
    with serving(folder, "--backend", reader, *flags) as server:
        restored = server.chat(*messages, **REQUEST)
    assert restored.twinkv["restored"] > 50 and restored.twinkv["prefilled"] <= 20
    with serving(folder, "--backend", "mlx", *FLAGS) as server:
        server.chat(RULES, reminded("Hello.", "Be brief."), **REQUEST)
        assert_equals_a_cold_run(server, messages, restored)


@pytest.mark.parametrize("fault", [None, "ordinary", "in the template"])
def test_a_special_token_that_the_model_lacks_is_text(tmp_path, fault):
    """The text-only sizes ship the tokenizer of the multimodal ones."""
    folder, extra = random_model(tmp_path / "model", "gemma3_text", OPTIONS), "<image_soft_token>"
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<pad{n}>" for n in range(tokenizer.get_vocab_size(), 832)])
    (tokenizer.add_tokens if fault == "ordinary" else tokenizer.add_special_tokens)([extra])
    assert tokenizer.token_to_id(extra) == SMALL["vocab_size"]
    tokenizer.save(str(folder / "tokenizer.json"))
    if fault == "in the template":
        template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
        (folder / "chat_template.jinja").write_text(extra + template)
    if fault:
        with pytest.raises(StartupError, match="more tokens than the model"):
            Model.load(ModelFiles.find(str(folder)))
    else:
        ours = Model.load(ModelFiles.find(str(folder))).tokenizer
        tokens = ours.encode(f"a {extra}")
        assert max(tokens) < SMALL["vocab_size"]
        assert b"".join(map(ours.piece, tokens)).strip() == f"a {extra}".encode()
