"""What a cache keeps once it is full, which is a running server's normal state."""

import pytest

from tests.support.fake_engine import CHECKPOINT_BYTES, CopyingEngine
from tests.support.harness import DETOURS, Core, system, take_detour, user
from twinkv_common.cache.eviction import EvictionQueue, rank_by_role

RULES, GO = system("rules " * 20), user("go on")
NEW_TURN = len("|<ugo on|<a")
BIG = {"ctx": 2000, "chunk": 64}


def fill_with_dead_chats(core, size):
    for number in range(core.limits.cache_bytes // size + 1):
        opening = user(f"{number} is dead".ljust(size, "."))
        core.ask(opening, core.ask(opening).reply, GO)


def conversation(core, turns, text="read this " * 4):
    history = [RULES]
    for _ in range(turns):
        history.append(user(text))
        history.append(core.ask(*history).reply)
    return history


@pytest.mark.parametrize("dead_chat", [50, 900])
@pytest.mark.parametrize("detour", DETOURS)
def test_a_hybrid_keeps_its_resume_point_through_a_detour(detour, dead_chat):
    core = Core(True, cache_bytes=3000, **BIG)
    fill_with_dead_chats(core, dead_chat)
    history = conversation(core, 2)
    for _ in range(6):  # so that the resume point is a milestone in some rounds and not in others
        take_detour(core, history, detour)
        turn = core.ask(*history, GO)
        assert turn.reuse.prefilled <= NEW_TURN
        history += [GO, turn.reply]


def test_an_edit_in_a_long_prompt_costs_little_more_than_what_follows_it():
    core = Core(True, cache_bytes=3000, ctx=2000)
    fill_with_dead_chats(core, 50)
    core.ask(user("x" * 1000))
    for position in (900, 500, 100):
        cached = core.ask(user("x" * position + "edited")).reuse.cached
        assert position - cached <= 3 * CHECKPOINT_BYTES + core.limits.chunk


def test_minor_milestones_yield_to_a_live_conversation():
    core = Core(True, cache_bytes=1700, **BIG)
    history = conversation(core, 2)
    core.ask(user("x" * 1000))
    assert core.ask(*history, GO).reuse.prefilled == NEW_TURN


def steps_for_subagents(core, count):
    fill_with_dead_chats(core, 50)
    prefix = system("shared " * 140)
    core.ask(prefix, GO, max_tokens=1)
    core.engine.pick = lambda state, lane: 97
    for number in range(count):
        core.submit(prefix, user(f"{number} look around"), max_tokens=200)
    steps = 0
    while core.scheduler.busy:
        core.tick()
        steps += 1
    return steps


@pytest.mark.parametrize("recurrent", [False, True])
def test_subagents_on_one_long_prefix_run_together(recurrent):
    assert steps_for_subagents(Core(recurrent, cache_bytes=2200, lanes=4, **BIG), 4) < 210


def test_nothing_is_evicted_for_a_fork_that_could_not_fit():
    core = Core(False, engine=CopyingEngine, cache_bytes=2000, reply_length=100, **BIG)
    history = conversation(core, 2)
    first, second = (core.submit(system("shared " * 140), user(task)) for task in "ab")
    while len(first.job.reply) < 10:
        core.tick()
    second.job.cancelled = True
    core.drain()
    assert core.ask(*history, GO).reuse.prefilled == NEW_TURN


def test_the_work_of_evicting_does_not_grow_with_the_cache():
    def ranks_for_a_request(cache_bytes):
        ranked = []
        core = Core(True, cache_bytes=cache_bytes, **BIG)
        core.scheduler.tree.queue = EvictionQueue(
            lambda node: ranked.append(node) or rank_by_role(node)
        )
        fill_with_dead_chats(core, 50)
        ranked.clear()
        core.ask(user("x" * 500))
        return len(ranked)

    assert ranks_for_a_request(20_000) <= 1.5 * ranks_for_a_request(2000)


HEAD = "".join(f"rule {number}. " for number in range(600))
# A 27B hybrid's costs, at which milestones stand 7,000 tokens apart.
DEAR_CHECKPOINTS = {"ctx": 8000, "chunk": 768, "checkpoint_bytes": 2349}


@pytest.mark.parametrize("shared", [1023, 1025, 4100, len(HEAD) - 1])
def test_a_prompt_that_parts_from_a_known_head_loses_at_most_1024_tokens(shared):
    core = Core(True, cache_bytes=100_000, **DEAR_CHECKPOINTS)
    core.ask(system(HEAD), GO)
    other_project = core.ask(system(f"{HEAD[:shared]}# Other rules"), GO)
    assert other_project.reuse.cached >= shared - 1024


def test_checkpoints_in_a_head_take_no_memory_that_a_live_conversation_needs():
    core = Core(True, cache_bytes=30_000, **DEAR_CHECKPOINTS)
    histories = [[system(f"{project}{HEAD}")] for project in "ab"]
    for turn in range(3):
        for history in histories:
            history.append(GO)
            request = core.ask(*history)
            assert turn == 0 or request.reuse.prefilled <= NEW_TURN
            history.append(request.reply)
