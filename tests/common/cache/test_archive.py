"""The core over the real disk tier. The harness checks every sample against a cold run."""

import errno
import logging
import os
import shutil
import stat
from threading import current_thread

import pytest

from tests.support.fake_engine import CHECKPOINT_BYTES
from tests.support.harness import DETOURS, REMINDER, Core, system, take_detour, user
from twinkv_common.engine import EXPORT_TOKENS
from twinkv_server.disk import files, listing, quota
from twinkv_server.disk.folder import Folder

RULES, TASK, GO = system("rules " * 60), user("a long task " * 70), user("go on")
NEW_TURN = 12


@pytest.fixture(params=[False, True], ids=["attention", "hybrid"])
def start(request, tmp_path):
    def core(binding="test", most=1 << 30, hourly=1 << 30, **options):
        options = {"ctx": 2000, "cache_bytes": 9000, "chunk": 64, **options}
        folders.append(Folder(tmp_path, binding, {}, most, hourly))
        return Core(request.param, folder=folders[-1], **options)

    folders = []
    yield core
    for folder in folders:
        folder.close()


def saved_turn(core, task=TASK, **owner):
    """The next request, which has lost its reminder."""
    first = core.ask(RULES, user(task.text + REMINDER), **owner)
    core.save()
    return RULES, task, first.reply, GO


def stored(folder, kind="*"):
    return sorted(folder.glob(f"*/*/{kind}-*"))


def end_of(path):
    return int(path.name.split("-")[2])


def restorable(core, position):
    """How much of a saved conversation serves a request that parts from it at a mark."""
    if core.limits.has_checkpoints:
        return position
    return position - position % EXPORT_TOKENS


def test_a_conversation_resumes_in_a_new_process_with_its_hidden_tokens(start, tmp_path):
    request = saved_turn(start())
    reuse = start().ask(*request).reuse
    assert (reuse.match, reuse.hidden, reuse.reason) == ("visible-prefix", len(REMINDER), None)
    assert reuse.prefilled <= NEW_TURN and reuse.restored == reuse.cached
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {0o600, 0o700}


def test_the_system_prompt_serves_another_task(start):
    saved_turn(start())
    assert start().ask(RULES, user("something else")).reuse.restored >= 256


@pytest.mark.parametrize("other", [{"binding": "other"}, {"tenant": "other"}])
def test_nothing_crosses_models_or_tenants(start, other):
    request = saved_turn(start())
    reuse = start(other.get("binding", "test")).ask(*request, tenant=other.get("tenant", "")).reuse
    assert (reuse.match, reuse.hidden) == ("miss", 0)


def test_each_token_is_written_once_and_old_checkpoints_are_thinned(start, tmp_path):
    core = start()
    request = saved_turn(core)
    for _ in range(20):
        turn = core.ask(*request)
        core.save()
        request = (*request, turn.reply, GO)
    length = len(turn.tokens) + 6
    spans = [path.name.split("-")[1:3] for path in stored(tmp_path, "kv")]
    assert sum(int(end) - int(begin) for begin, end in spans) == length
    assert len(stored(tmp_path, "shared")) == core.limits.has_checkpoints
    assert len(stored(tmp_path, "state")) <= 6 + length // (6 * CHECKPOINT_BYTES)


@pytest.mark.parametrize("restart_first", [False, True])
@pytest.mark.parametrize("detour", DETOURS)
def test_a_detour_deletes_nothing_that_the_next_turn_needs(start, detour, restart_first):
    core = start()
    history = saved_turn(core)
    history = [*history, core.ask(*history).reply]
    core.save()
    if restart_first:
        core = start()
    take_detour(core, history, detour)
    core.save()
    assert start().ask(*history, GO).reuse.prefilled <= NEW_TURN


@pytest.mark.parametrize("detour", ["side request", "two side requests", None])
def test_a_busy_full_cache_saves_a_fallback_before_it_evicts_it(start, detour):
    """There is never an idle moment to save in, and fallbacks are evicted before their leaf."""
    core = start(cache_bytes=5000)

    def other_chats(name):
        for number in range(30):
            opening = user(f"{number} {name}".ljust(200, "."))
            core.ask(opening, core.ask(opening).reply, GO)

    other_chats("before")
    history = [system("rules " * 20)]
    for number in range(3):
        history.append(user(f"{number} read this " * 8))
        history.append(core.ask(*history).reply)
    if detour:
        take_detour(core, history, detour)
    other_chats("after")
    core.save()
    if detour:
        turn = core.ask(*history, GO)
        assert turn.reuse.cached >= restorable(core, len(turn.tokens) - NEW_TURN)
    else:
        resent = core.ask(*history[:-1])
        assert resent.reuse.cached == restorable(core, len(resent.tokens) - 1)


def test_a_first_turn_can_be_sent_again_after_a_restart(start):
    core = start()
    first = core.ask(RULES, TASK)
    core.save()
    assert start().ask(RULES, TASK).reuse.restored == restorable(core, len(first.tokens) - 1)


def test_a_system_prompt_is_saved_though_another_began_the_same_way(start):
    core = start()
    core.ask(system(RULES.text[:40] + "of another agent"), TASK)
    saved_turn(core)
    reuse = start().ask(RULES, user("something else")).reuse
    assert reuse.restored >= restorable(core, len(RULES.text))


def test_a_system_prompt_is_as_fresh_on_disk_as_the_conversations_that_it_begins(start, tmp_path):
    request = saved_turn(start())
    for path in stored(tmp_path):
        os.utime(path, (0, 0))
    core = start()
    core.ask(*request)
    core.save()
    assert all(path.stat().st_mtime for path in stored(tmp_path, "shared"))


@pytest.mark.parametrize("free", [0, 150, 300], ids=["admission", "growth", "checkpoint"])
def test_an_eviction_is_saved_a_piece_at_a_time_while_a_stream_goes_on(start, free):
    core = start(cache_bytes=8000, ctx=7000, reply_length=None)
    old = core.ask(user("old " * 800), max_tokens=1)
    stream = core.submit(user("stream"), max_tokens=120)
    while not stream.job.reply:
        core.tick()
    spare = core.limits.cache_bytes - core.engine.used_bytes()
    new = core.submit(user("n" * (spare - free)), max_tokens=400)
    while not new.finish:
        exported, streamed = core.engine.exported, len(stream.job.reply)
        core.tick()
        assert core.engine.exported - exported <= 1
        assert stream.finish or len(stream.job.reply) > streamed
    core.ask(user("z" * 6900), max_tokens=1)
    reuse = core.ask(user("old " * 800), old.reply, GO, max_tokens=1).reuse
    assert reuse.restored > 2000 and reuse.prefilled <= NEW_TURN


def test_a_nearly_full_cache_saves_its_next_victim_before_anybody_waits_for_that(start):
    core = start(cache_bytes=2400, reply_length=None)
    core.ask(user("old " * 300), max_tokens=1)
    core.ask(user("busy " * 110), max_tokens=100)
    new = core.submit(user("n" * 1000))
    core.tick()
    assert new.job.cached is not None and core.engine.exported


def test_an_evicted_conversation_comes_back(start):
    core = start(cache_bytes=2100)
    first = core.ask(RULES, TASK)
    core.ask(user("another " * 220))
    reuse = core.ask(RULES, TASK, first.reply, GO).reuse
    assert reuse.restored > 800 and reuse.prefilled <= NEW_TURN


@pytest.mark.parametrize("damage", ["flipped", "truncated", "empty", "swapped", "folder"])
def test_a_damaged_file_is_a_logged_miss(start, tmp_path, damage, caplog):
    caplog.set_level(logging.INFO, "twinkv")
    request = saved_turn(start())
    unused = {*stored(tmp_path, "shared"), *sorted(stored(tmp_path, "state"), key=end_of)[:-1]}
    sound = {path: path.read_bytes() for path in stored(tmp_path) if path not in unused}
    for path, data in sound.items():
        other = next(content for content in sound.values() if content != data)
        flipped = data[:-1] + bytes([data[-1] ^ 1])
        path.write_bytes(
            {"flipped": flipped, "truncated": data[:-9], "swapped": other}.get(damage, b"")
        )
        if damage == "folder":
            path.unlink()
            path.mkdir()
        caplog.clear()
        core = start()
        core.folder.saving = False
        assert core.ask(*request).reuse.prefilled > NEW_TURN
        core.states.readers.shutdown()  # or a read ahead could meet the next damage
        assert path.name in caplog.text
        shutil.rmtree(path, ignore_errors=True)
        for one, content in sound.items():
            one.write_bytes(content)


def test_no_byte_of_a_file_can_change_unseen(start, tmp_path):
    saved_turn(start(), user("task"))
    for path in stored(tmp_path):
        sound = path.read_bytes()
        for at in range(len(sound)):
            path.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :])
            with pytest.raises(files.DamagedError):
                files.read(path)


def size(folder):
    return sum(entry.size for entry in quota.scan(folder))


def test_another_models_files_count_and_go_first(start, tmp_path):
    saved_turn(start("other"))
    one = size(tmp_path)
    request = saved_turn(start(most=one * 3 // 2))
    assert one < size(tmp_path) <= one * 3 // 2
    assert start().ask(*request).reuse.prefilled <= NEW_TURN


def test_at_the_quota_the_outgoing_conversation_spares_the_incoming(start, tmp_path):
    request = saved_turn(start())
    core = start(most=size(tmp_path) * 2, cache_bytes=2100)
    core.ask(user("another " * 220))
    assert core.ask(*request).reuse.prefilled <= NEW_TURN


def test_a_conversation_that_outgrows_the_quota_is_saved_only_in_part(start, tmp_path):
    core = start()
    core.states.token_bytes = core.folder.quota_bytes // 1000
    assert len(core.ask(RULES, TASK).tokens) > 1000
    core.save()
    assert 500 < max(map(end_of, stored(tmp_path, "kv"))) < 900


def test_the_write_rate_holds_a_save_back_until_the_last(start):
    core = start(hourly=9000)
    request = saved_turn(core)
    assert core.scheduler.tree.unsaved() and core.folder.written < 20_000
    core.folder.lift_rate()
    core.save()
    assert start().ask(*request).reuse.prefilled <= NEW_TURN


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_turns_saving_off(start, tmp_path, code, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    request = saved_turn(start())
    monkeypatch.setattr(os, "replace", refuse)
    core = start()
    assert core.ask(*request).reuse.restored
    core.save()
    assert not core.folder.saving and caplog.text.count(os.strerror(code)) == 1
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_request_cancelled_while_it_is_restored_changes_nothing(start):
    request = saved_turn(start())
    core = start()
    turn = core.submit(*request)
    core.tick()
    core.tick()
    turn.job.cancelled = True
    assert core.ask(*request).reuse.prefilled <= NEW_TURN


@pytest.mark.parametrize("then", [GO, user("no, this")])
def test_a_reply_that_was_cut_off_costs_the_conversation_nothing(start, then):
    request = saved_turn(core := start())
    turn = core.submit(*request)
    while len(turn.job.reply) < 3:
        core.tick()
    turn.job.cancelled = True
    core.drain()
    core.save()
    assert start().ask(*request[:-1], then).reuse.prefilled <= NEW_TURN + 3


def test_with_exact_history_the_expected_transcript_is_saved(start):
    core, task = start(history="exact"), user("task" + REMINDER)
    turns = [core.ask(RULES, task).reply, TASK]
    turns.append(core.ask(RULES, task, *turns).reply)
    core.save()
    assert start(history="exact").ask(RULES, user("task"), *turns, GO).reuse.prefilled <= NEW_TURN


def test_deterministic_states_come_back_in_whole_chunks(start):
    """The chunks are not whole blocks of the archive, so a restore must end within a piece."""
    options = {"deterministic": True, "chunk": 96}
    first = start(**options).ask(RULES, TASK)
    first.core.save()
    reuse = start(**options).ask(RULES, TASK, first.reply, GO).reuse
    assert reuse.restored == reuse.cached == len(first.tokens) // 96 * 96 == 1152


def test_the_device_thread_lists_no_files(start, monkeypatch):
    request = saved_turn(start())
    core = start()
    turn = core.submit(*request)
    listers = []
    listdir = os.listdir
    monkeypatch.setattr(
        os, "listdir", lambda path: listers.append(current_thread()) or listdir(path)
    )
    core.drain()
    core.save()
    assert turn.reuse.restored and current_thread() not in listers


def test_after_the_cache_is_cleared_one_more_turn_saves_it_all_again(start, tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "STALE_SECONDS", 0)
    core = start()
    request = saved_turn(core)
    quota.prune(quota.scan(tmp_path), 0)
    request = (*request, core.ask(*request).reply, GO)
    core.save()
    assert start().ask(*request).reuse.prefilled <= NEW_TURN


def test_a_file_that_another_server_pruned_is_written_again(start, tmp_path):
    core = start()
    request = saved_turn(core)
    stored(tmp_path, "kv")[0].unlink()
    for _ in range(2):
        turn = core.ask(*request)
        core.save()
        request = (*request, turn.reply, GO)
    assert start().ask(*request).reuse.prefilled <= NEW_TURN


def test_running_out_of_descriptors_deletes_nothing_and_saving_goes_on(
    start, tmp_path, monkeypatch
):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    request, before = saved_turn(start()), stored(tmp_path)
    monkeypatch.setattr(files, "read", refuse)
    monkeypatch.setattr(files, "write", refuse)
    (core := start()).ask(*request)
    core.save()
    assert core.folder.saving and stored(tmp_path) == before
