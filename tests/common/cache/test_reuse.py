"""How much the core computes. The harness checks each sampled token against a cold run."""

from itertools import pairwise

import pytest

from tests.support.harness import REMINDER, Core, system, user
from twinkv_common.errors import ContextOverflowError
from twinkv_common.history.conversation import Message
from twinkv_common.scheduling.job import Finish

pytestmark = pytest.mark.parametrize("recurrent", [False, True], ids=["attention", "hybrid"])
SYSTEM, GO = system("Be careful. " * 5), user("Go on.")
NEW_TURN = len("|<uGo on.|<a")


def test_a_dropped_reminder_costs_nothing_even_after_a_tool_loop(recurrent):
    core = Core(recurrent)
    history = [SYSTEM, user("Fix it." + REMINDER)]
    for n in range(4):
        history += [core.ask(*history).reply, Message("tool", f"file {n}")]
    history.append(core.ask(*history).reply)
    history[1] = user("Fix it.")
    turn = core.ask(*history, user("Next." + REMINDER))
    assert (turn.reuse.match, turn.reuse.reason) == ("visible-prefix", None)
    assert (turn.reuse.prefilled, turn.reuse.hidden) == (
        NEW_TURN - 1 + len(REMINDER),
        len(REMINDER),
    )
    assert turn.context.count(REMINDER) == 2
    assert core.engine.copied_tokens == 0


@pytest.mark.parametrize("history", ["live", "exact"])
def test_every_appended_turn_hits(recurrent, history):
    core, messages = Core(recurrent, history), [SYSTEM, GO]
    for _ in range(5):
        messages += [core.ask(*messages).reply, GO]
        before = core.engine.computed
        turn = core.ask(*messages, max_tokens=1)
        assert (turn.reuse.match, turn.reuse.prefilled) == ("exact-prefix", NEW_TURN)
        assert core.engine.computed - before == NEW_TURN


def test_exact_history_resumes_just_before_the_message_that_lost_its_span(recurrent):
    core = Core(recurrent, "exact")
    core.pauses = False
    history = [SYSTEM, GO, Message("assistant", "Made up."), GO, Message("assistant", "Yes.")]
    first = core.ask(*history, user("Fix it." + REMINDER))
    turn = core.ask(*history, user("Fix it."), first.reply, GO)
    assert REMINDER not in turn.context
    assert turn.reuse.cached >= turn.context.index("Fix it.")
    assert "messages[5]" in turn.reuse.reason


def test_an_identical_request_feeds_one_token(recurrent):
    core = Core(recurrent)
    first, again = core.ask(SYSTEM, GO), core.ask(SYSTEM, GO)
    assert (again.reply, again.reuse.prefilled, again.reuse.reason) == (first.reply, 1, None)


@pytest.mark.parametrize("length", range(10, 45, 3))
def test_a_shared_system_prompt_is_reused_at_any_length(recurrent, length):
    core, shared = Core(recurrent), system("s" * length)
    core.ask(shared, user("a" * 100))
    assert core.ask(shared, user("b" * 100)).reuse.cached == length + len("<s|<u")


def test_an_observed_fork_gets_a_checkpoint(recurrent):
    core = Core(recurrent)
    turns = [core.ask(user("shared " * 14 + end * 30)) for end in "abc"]
    assert turns[-1].reuse.cached == 100


def test_subagents_and_titles_leave_the_main_conversation_warm(recurrent):
    core, messages = Core(recurrent, cache_bytes=700), [SYSTEM, GO]
    messages += [core.ask(*messages).reply, GO]
    messages += [core.ask(*messages).reply, GO]
    for n in range(20):
        core.ask(SYSTEM, user(f"{n}: look around " * 3))
    assert core.ask(*messages).reuse.prefilled == NEW_TURN


def test_an_evicted_conversation_keeps_its_hidden_tokens_and_says_why_it_was_slow(recurrent):
    core = Core(recurrent)
    first = core.ask(user("Hi" + REMINDER))
    core.evict_all()
    turn = core.ask(user("Hi"), first.reply, GO)
    assert (turn.reuse.match, turn.reuse.hidden) == ("miss", len(REMINDER))
    assert "evicted" in turn.reuse.reason


def test_hidden_tokens_that_no_longer_fit_are_let_go(recurrent):
    core = Core(recurrent, ctx=80)
    first = core.ask(user("Hi" + REMINDER))
    turn = core.ask(user("Hi"), first.reply, user("x" * 30))
    assert REMINDER not in turn.context
    assert (turn.reuse.hidden, "no longer fit" in turn.reuse.reason) == (0, True)
    with pytest.raises(ContextOverflowError):
        core.ask(user("x" * 75))


def test_hidden_tokens_never_squeeze_the_reply(recurrent):
    core = Core(recurrent, reply_length=30)
    first = core.ask(user("Hi" + REMINDER * 7))
    assert core.ask(user("Hi"), first.reply, GO, max_tokens=2).reuse.match == "visible-prefix"
    turn = core.ask(user("Hi"), first.reply, GO)
    assert (turn.finish, "no longer fit" in turn.reuse.reason) == (Finish.END_OF_TURN, True)


def test_a_conversation_shrinks_from_its_end(recurrent):
    core, messages = Core(recurrent, ctx=2000, cache_bytes=5000), [SYSTEM, GO]
    for _ in range(10):
        last = core.ask(*messages)
        messages += [last.reply, user("x" * 100)]
    tree = core.scheduler.tree
    left = [tree.match("", last.tokens).resumable for _ in iter(tree.evict, False)]
    assert left[-1] == 0
    assert all(0 <= before - after < 300 for before, after in pairwise([len(last.tokens), *left]))


def test_short_prompts_cannot_starve_a_long_one(recurrent):
    core = Core(recurrent)
    long, shorts = core.submit(user("x" * 300)), []
    for n in range(200):
        shorts = [turn for turn in shorts if not turn.finish]
        if len(shorts) < 2:
            shorts.append(core.submit(user(f"{n}" + "y" * 60), max_tokens=1))
        core.tick()
    assert long.finish


def test_tokens_past_a_stop_string_are_forgotten(recurrent):
    core = Core(recurrent)
    first = core.ask(SYSTEM, GO, stop_after=5)
    turn = core.ask(SYSTEM, GO, first.reply, GO)
    assert turn.context.startswith(first.context + first.reply.text + "\x02")
    assert turn.reuse.cached >= len(first.context) - 1
    assert core.engine.copied_tokens == 0


def test_requests_wait_for_a_prefix_that_is_being_computed(recurrent):
    core = Core(recurrent)
    turns = [core.submit(user("shared " * 20 + end)) for end in "abc"]
    core.drain()
    assert [turn.reuse.cached for turn in turns] == [0, 142, 142]


def test_tenants_share_no_state(recurrent):
    core = Core(recurrent)
    turns = [core.submit(SYSTEM, GO, tenant=name) for name in "ab"]
    core.drain()
    assert [turn.reuse.cached for turn in [*turns, core.ask(SYSTEM, GO, tenant="c")]] == [0, 0, 0]


def test_a_short_turn_does_not_wait_for_a_long_prefill(recurrent):
    core = Core(recurrent)
    long, short = core.submit(user("x" * 380)), core.submit(GO)
    while not short.finish:
        core.tick()
    assert not long.job.reply


def test_when_memory_runs_out_the_newest_request_pauses_and_then_goes_on(recurrent):
    core = Core(recurrent, cache_bytes=450, reply_length=300)
    old, new = core.submit(user("one")), core.submit(user("two"))
    while not old.finish:
        core.tick()
    assert 0 < len(new.job.reply) < 300
    core.drain()
    assert "paused for memory" in new.reuse.reason
    assert new.reply == Core(recurrent, reply_length=300).ask(user("two")).reply


def test_a_cancelled_prefill_stops_at_once_and_harms_nobody(recurrent):
    core = Core(recurrent)
    first = core.ask(SYSTEM, GO)
    doomed = core.submit(SYSTEM, GO, first.reply, user("x" * 200))
    core.tick()
    doomed.job.cancelled, before = True, core.engine.computed
    core.drain()
    assert (doomed.finish, core.engine.computed) == (Finish.CANCELLED, before)
    assert core.ask(SYSTEM, GO, first.reply, GO).reuse.prefilled <= NEW_TURN


def test_after_an_engine_failure_each_conversation_is_told(recurrent):
    core = Core(recurrent)
    firsts = [core.ask(user(text)) for text in "ab"]
    core.engine.fail_in = 2
    assert core.ask(GO).finish is Finish.FAILED
    for text, first in zip("ab", firsts, strict=True):
        assert "engine failure" in core.ask(user(text), first.reply, GO).reuse.reason
    assert core.ask(GO).reuse.reason is None


def test_a_new_chat_outlasts_conversations_that_are_long_dead(recurrent):
    core = Core(recurrent, cache_bytes=4000)
    for number in range(80):
        opening = user(f"{number} is an old chat")
        core.ask(opening, core.ask(opening).reply, user("go on"))
    first = core.ask(user("a new chat"))
    core.ask(user("another " * 30))
    assert core.ask(user("a new chat"), first.reply, user("go on")).reuse.cached > len(first.tokens)
