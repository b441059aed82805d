"""A huge prompt is refused or cut with little of it tokenised. `bench/refusals.py` times that."""

import httpx
import pytest

from tests.support.families import FAMILIES
from tests.support.huge import FITS_WHEN_CUT, NEVER_FITS, PATHS, Dialogue, huge, pages
from tests.support.serving import reply_of, scripted, user

CTX = 8192
LITTLE = 200_000  # characters, of 8 MiB
STRETCH = 1 << 20  # a history of many messages is dropped unread in stretches of this size
# What each API's clients look for, to compact their history.
OVERFLOW = {
    "/v1/chat/completions": "context_length_exceeded",
    "/v1/messages": "prompt is too long",
    "/v1/responses": "Your input exceeds the context window",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return FAMILIES["qwen3_5_think"].model(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def shifting(model):
    with scripted("--ctx", CTX, "--context-shift", "rebuild", model=model) as server:
        yield server


@pytest.fixture
def watch(monkeypatch):
    """Gives the lengths of the texts that a server tokenises from then on."""

    def watch(server):
        vocabulary = server.service.model.tokenizer.vocabulary
        encode = vocabulary.encode
        lengths = []

        def counted(control, text):
            lengths.append(len(text))
            return encode(control, text)

        monkeypatch.setattr(vocabulary, "encode", counted)
        return lengths

    return watch


def post(server, path, dialogue, **more):
    return httpx.post(server.url + path, json=dialogue.body(path) | more, timeout=120)


def every_api_in_turn(names):
    """The APIs share all that measures a prompt, so `make test` gives each case just one."""
    return [
        pytest.param(name, path, marks=() if row % len(PATHS) == column else pytest.mark.slow)
        for row, name in enumerate(names)
        for column, path in enumerate(PATHS)
    ]


@pytest.mark.parametrize(("name", "path"), every_api_in_turn(NEVER_FITS))
def test_what_no_cut_can_fit_is_refused(shifting, watch, name, path):
    tokenised = watch(shifting)
    answer = post(shifting, path, NEVER_FITS[name]())
    assert answer.status_code == 400 and OVERFLOW[path] in answer.text
    assert sum(tokenised) < LITTLE


@pytest.mark.parametrize(("name", "path"), every_api_in_turn(FITS_WHEN_CUT))
def test_what_a_cut_drops_is_served(shifting, watch, name, path):
    tokenised = watch(shifting)
    report = post(shifting, path, FITS_WHEN_CUT[name]()).raise_for_status().json()["twinkv"]
    assert report["dropped"] >= 2 and report["shifts"] == 1
    assert all(kept in shifting.context() for kept in ("Be brief.", "The task.", "The result."))
    if "many" in name:
        assert CTX // 3 < report["cached"] + report["prefilled"] < CTX
        assert sum(tokenised) < STRETCH + LITTLE
    else:
        assert report["dropped"] <= 4 and sum(tokenised) < LITTLE


def test_a_task_just_too_long_is_refused_before_its_history_is_read(shifting, watch):
    tokenised = watch(shifting)
    answer = post(shifting, PATHS[0], Dialogue(old_tasks=pages()[:200], task="word " * CTX))
    assert answer.status_code == 400 and sum(tokenised) < 6 * CTX


def test_the_size_is_exact_up_to_twice_the_context_though_the_start_is_denser(shifting):
    tokenizer = shifting.service.model.tokenizer
    dense, sparse = "7 1 " * 20_000, huge()[:200_000]
    ctx = tokenizer.count(dense + sparse) // 2 + 100
    assert tokenizer.estimate_if_oversized(dense + sparse, ctx) is None
    assert tokenizer.estimate_if_oversized(dense + sparse, ctx - 200)


def test_truncation_auto_is_refused_in_the_stream_where_codex_looks(qwen, watch):
    tokenised = watch(qwen)
    answer = post(qwen, "/v1/responses", NEVER_FITS["first task"](), stream=True)
    assert "response.failed" in answer.text and "context_length_exceeded" in answer.text
    assert sum(tokenised) < LITTLE


def test_without_shift_a_thought_counts_only_where_it_is_rendered(qwen, watch):
    tokenised = watch(qwen)
    thought = {"role": "assistant", "content": "Fine.", "reasoning": huge()}
    assert qwen.chat(user("One."), thought, user("Two.")).choices
    assert post(qwen, PATHS[0], NEVER_FITS["last thought"]()).status_code == 400
    assert sum(tokenised) < LITTLE


def test_count_tokens_estimates_what_cannot_fit_and_counts_what_a_cut_leaves(shifting, watch):
    def count(dialogue):
        return post(shifting, "/v1/messages/count_tokens", dialogue).json()["input_tokens"]

    expected = shifting.service.model.tokenizer.count(pages()[0]) * len(pages())
    tokenised = watch(shifting)
    assert count(NEVER_FITS["last result"]()) == pytest.approx(expected, rel=0.05)
    assert count(FITS_WHEN_CUT["old task"]()) == count(Dialogue())
    assert sum(tokenised) < LITTLE


def test_a_running_conversation_outlives_a_huge_message(shifting, watch):
    tokenised = watch(shifting)
    messages = [user("Start.")]
    messages += [reply_of(shifting.chat(*messages)), user(huge() + "!")]
    assert httpx.post(shifting.url + PATHS[0], json={"messages": messages}).status_code == 400
    messages += [{"role": "assistant", "content": "That was too long."}, user("Never mind.")]
    cut = shifting.chat(*messages)
    after = shifting.chat(*messages, reply_of(cut), user("Go on."))
    assert (cut.twinkv["shifts"], cut.twinkv["dropped"]) == (1, 4)
    assert (after.twinkv["shifts"], after.twinkv["dropped"]) == (0, 4)
    assert after.twinkv["cached"] >= cut.usage.prompt_tokens
    assert sum(tokenised) < LITTLE


def test_a_cut_that_the_request_alone_decides_stays_put_in_an_oversized_history(shifting):
    tasks = pages()[:300]
    dropped = []
    for number in range(12):
        tasks.append(f"Task {number}. " + "word " * 300)
        dialogue = Dialogue(old_tasks=tasks, task=f"Not on record {number}.", rounds=[])
        dropped.append(post(shifting, PATHS[0], dialogue).json()["twinkv"]["dropped"])
    assert dropped == sorted(dropped) and len(set(dropped)) <= 2
