"""What the disk tier does for one request must not grow with what it holds."""

import hashlib
import os
import shutil
import threading
import time

import pytest

from tests.support.disk import (
    Agent,
    chat_tokens,
    count_calls,
    disk_bytes,
    open_folder,
    restorable,
    save_chat,
    states_in,
    wait_for_writes,
)
from twinkv_common.cache.archive import Piece
from twinkv_common.history.ledger import Ledger
from twinkv_server.disk import files, quota
from twinkv_server.disk.records import Records

CHAT = 600  # tokens, in four files


def save_chats(states, numbers, length=CHAT):
    for number in numbers:
        save_chat(states, chat_tokens(number, length))
        wait_for_writes(states.folder)


@pytest.fixture
def crowded(tmp_path, monkeypatch):
    """A server whose first block has 200 files, which it has listed and takes for a crowd."""
    monkeypatch.setattr("twinkv_server.disk.listing._CROWD", 64)
    states = states_in(open_folder(tmp_path))
    save_chats(states, range(100), length=30)
    assert restorable(states, chat_tokens(7, CHAT)) == 30
    return states


def pass_time(monkeypatch, seconds):
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + seconds)


def test_a_new_chat_neither_lists_nor_hashes_the_chats_that_share_its_block(crowded, monkeypatch):
    pass_time(monkeypatch, 11)
    calls = count_calls(monkeypatch, (os, "listdir"), (hashlib, "sha256"))
    assert restorable(crowded, chat_tokens(1000, CHAT)) == 0
    assert calls["listdir"] == 0 and calls["sha256"] < 10


def test_saving_many_chats_hashes_only_the_tokens_of_each(crowded, monkeypatch):
    calls = count_calls(monkeypatch, (hashlib, "sha256"))
    save_chats(crowded, range(100, 120), length=30)
    assert calls["sha256"] < 20 * 10


def test_another_servers_conversation_is_found_at_once_through_a_crowded_block(crowded, tmp_path):
    save_chats(states_in(open_folder(tmp_path)), [1000])
    assert restorable(crowded, chat_tokens(1000, CHAT)) == CHAT


def test_another_servers_short_chat_in_a_crowded_block_is_found_later(
    crowded, tmp_path, monkeypatch
):
    save_chats(states_in(open_folder(tmp_path)), [1000], length=30)
    pass_time(monkeypatch, 60)
    assert restorable(crowded, chat_tokens(1000, CHAT)) == 30


def test_among_hundreds_of_files_another_servers_short_chat_is_found_at_once(tmp_path):
    states = states_in(open_folder(tmp_path))
    save_chats(states, range(100), length=30)
    assert restorable(states, chat_tokens(7, CHAT)) == 30
    save_chats(states_in(open_folder(tmp_path)), [1000], length=30)
    assert restorable(states, chat_tokens(1000, CHAT)) == 30


def test_files_that_were_cleared_from_a_crowded_block_are_not_offered(crowded):
    shutil.rmtree(crowded.folder.path)
    assert restorable(crowded, chat_tokens(7, CHAT)) == 0


def test_no_write_at_a_full_quota_looks_at_all_files_or_opens_a_record(tmp_path, monkeypatch):
    folder = open_folder(tmp_path)
    states = states_in(folder)
    ledger = Ledger(store=Records(folder))
    for number in range(150):
        Agent(ledger, name=str(number)).talk(4)
        save_chats(states, [number])
    entries = len(list(tmp_path.rglob("*")))
    full = disk_bytes(tmp_path)
    states = states_in(open_folder(tmp_path, quota_bytes=full))
    calls = count_calls(monkeypatch, (os, "lstat"), (os, "stat"), (files, "peek_about"))
    for number in range(150, 180):
        pass_time(monkeypatch, 11)
        calls.clear()
        save_chats(states, [number])
        assert calls["peek_about"] == 0 and 0 < calls.total() < entries / 4
    assert 0.99 * full < disk_bytes(tmp_path) <= full
    assert restorable(states, chat_tokens(0, CHAT)) == 0
    assert restorable(states, chat_tokens(100, CHAT)) == CHAT


def test_the_quota_counts_the_blocks_of_files_and_of_folders(tmp_path):
    states = states_in(open_folder(tmp_path, quota_bytes=200_000))
    save_chats(states, range(60))
    assert 150_000 < disk_bytes(tmp_path) == states.folder.used <= 200_000


def test_servers_that_share_a_folder_keep_near_one_quota(tmp_path):
    most = 1 << 20
    one, other = (states_in(open_folder(tmp_path, quota_bytes=most)) for _ in range(2))
    writers = [one] * 50 + [other] * 20 + [one, other] * 30
    for number, states in enumerate(writers):
        save_chats(states, [number])
        assert disk_bytes(tmp_path) <= 1.1 * most
    assert disk_bytes(tmp_path) >= 0.9 * most


def test_a_file_that_another_server_has_used_is_not_the_first_to_go(tmp_path):
    save_chats(states_in(open_folder(tmp_path)), range(100))
    pruning = states_in(open_folder(tmp_path, quota_bytes=disk_bytes(tmp_path)))
    using = states_in(open_folder(tmp_path))
    assert restorable(using, chat_tokens(0, CHAT)) == CHAT
    save_chats(using, [0])
    save_chats(pruning, [100])
    assert [restorable(pruning, chat_tokens(number, CHAT)) for number in (0, 1)] == [CHAT, 0]


def test_a_server_learns_that_the_cache_was_cleared(tmp_path):
    states = states_in(open_folder(tmp_path))
    save_chats(states, range(5))
    quota.prune(quota.scan(tmp_path), 0)
    save_chats(states, range(5, 20))
    assert states.folder.used == disk_bytes(tmp_path)


def test_a_folder_that_was_left_empty_is_pruned(tmp_path):
    (tmp_path / "model" / "block").mkdir(parents=True)
    assert quota.prune(quota.scan(tmp_path), 0) == 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("is_last_save", [False, True])
def test_touches_do_not_pile_up_behind_a_slow_writer_but_for_the_last_save(
    tmp_path, monkeypatch, is_last_save
):
    folder = open_folder(tmp_path)
    saved = states_in(folder).prefix("", [0] * 10)
    pieces = [Piece("kv", 0, 10)]
    calls = count_calls(monkeypatch, (folder, "touch"))
    if is_last_save:
        folder.lift_rate()
    resumed = threading.Event()
    folder.later(resumed.wait, 60)
    for _ in range(500):
        saved.read(pieces).close()
        saved.keep(pieces, superseded=[])
    resumed.set()
    wait_for_writes(folder)
    if is_last_save:
        assert calls["touch"] == 1000
    else:
        assert 0 < calls["touch"] <= 128
    calls.clear()
    saved.keep(pieces, superseded=[])
    wait_for_writes(folder)
    assert calls["touch"] == 1


def test_records_share_one_task_behind_a_slow_writer_and_all_are_written(tmp_path, monkeypatch):
    folder = open_folder(tmp_path)
    ledger = Ledger(store=Records(folder))
    resumed = threading.Event()
    folder.later(resumed.wait, 60)
    calls = count_calls(monkeypatch, (folder, "later"))
    for number in range(50):
        Agent(ledger, name=str(number % 25)).talk()
    resumed.set()
    assert calls["later"] == 1
    folder.close()
    assert len(list(tmp_path.rglob("record-*"))) == 25
