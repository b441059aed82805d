"""With `--history exact`, a pause is used to prefill the transcript that will come next."""

import pytest

from tests.support.harness import REMINDER, Core, ToyTemplate, system, user
from twinkv_common.history.conversation import Conversation

pytestmark = pytest.mark.parametrize("recurrent", [False, True])
RULES = system("rules " * 5)


def new_tokens(message):
    return len(ToyTemplate().render(Conversation((message,))))


@pytest.mark.parametrize("alone", [False, True])
def test_each_task_starts_warm_though_the_last_one_lost_its_span(recurrent, alone):
    core, history = Core(recurrent, "exact", ctx=600, cache_bytes=3000), [RULES]
    for number in range(3):
        task, read = user(f"task {number}"), user("a long file " * 4)
        sent = [task, user(REMINDER)] if alone else [user(task.text + REMINDER)]
        first = core.ask(*history, *sent)
        if number:
            assert first.reuse.prefilled <= sum(map(new_tokens, sent))
            assert first.reuse.hidden == 0 and first.context.count("plan first") == 1
        second = core.ask(*history, *sent, first.reply, read)
        history += [task, first.reply, read, second.reply]


def test_nothing_is_computed_for_a_client_that_keeps_its_spans(recurrent):
    core, history = Core(recurrent, "exact"), [RULES]
    for _ in range(3):
        before = core.engine.computed
        turn = core.ask(*history, user("task" + REMINDER))
        history = [*turn.conversation.messages, turn.reply]
    assert core.engine.computed - before == turn.reuse.prefilled + len(turn.job.reply) - 1


def test_a_guess_is_dropped_once_its_conversation_has_moved_on(recurrent):
    core, task = Core(recurrent, "exact"), user("task " * 20 + REMINDER)
    first = core.submit(RULES, user(REMINDER + task.text))
    while not first.finish:
        core.tick()
    core.pauses, before = False, core.engine.computed
    second = core.ask(*first.conversation.messages, first.reply, user("go on"))
    assert core.engine.computed - before == second.reuse.prefilled + len(second.job.reply) - 1


@pytest.mark.parametrize("cache_bytes", [1300, 1500])
def test_in_a_tight_cache_a_guess_evicts_no_conversation(recurrent, cache_bytes):
    core, history = Core(recurrent, "exact", ctx=600, cache_bytes=cache_bytes), [user("a" * 450)]
    for _ in range(2):
        history += [core.ask(*history).reply, user("more")]
    task = user("task" + REMINDER)
    core.ask(task, core.ask(task).reply, user("b" * 400))
    assert core.ask(*history).reuse.prefilled <= new_tokens(history[-1]) + 1
