"""Ledger records on disk: what a turn costs, and what the quota leaves of a conversation."""

import os
import shutil
import threading
import time
from collections import Counter

import pytest

from tests.support.models import FIXTURES
from twinkv_common.history.conversation import Conversation, Message
from twinkv_common.history.ledger import Carryover, Ledger
from twinkv_common.history.spans import SpanScanner
from twinkv_common.history.visible import chain
from twinkv_server.disk import files, quota
from twinkv_server.disk.folder import Folder
from twinkv_server.disk.records import Records


@pytest.fixture
def folder(tmp_path):
    folder = Folder(tmp_path, "test", {}, 1 << 30, 1 << 30)
    yield folder
    folder.close()


def wait_for_writes(folder):
    written = threading.Event()
    folder.later(written.set)
    assert written.wait(30)


class Chat:
    """A conversation in which each turn adds one token."""

    def __init__(self, folder, name="chat"):
        self.folder = folder
        self.name = name
        self.ledger = Ledger(store=Records(folder))
        self.messages = ()

    def links(self):
        return chain(Conversation(self.messages, id=self.name), SpanScanner())

    def talk(self, turns=1):
        for _ in range(turns):
            parent = self.ledger.find(self.links()).record
            self.messages += (Message("user", "Go on."), Message("assistant", "OK"))
            tokens = list(range(len(self.messages) // 2))
            self.ledger.add(parent, self.links(), tokens, len(tokens), Carryover())
            wait_for_writes(self.folder)

    def file_of(self, turn):
        replies = [link for link in self.links() if link.is_reply]
        [path] = (self.folder.path / replies[turn].key.hex()).iterdir()
        return path

    def turns_after_a_restart(self):
        record = Ledger(store=Records(self.folder)).find(self.links()).record
        return len(record.tokens()) if record else 0


def prune_one_file(root):
    entries = quota.scan(root)
    quota.prune(entries, sum(entry.size for entry in entries) - 1)


def test_a_late_turn_visits_no_more_files_than_an_early_one(folder, monkeypatch):
    visits = Counter()
    chat = Chat(folder)

    def counted(function):
        def call(path, *arguments, **options):
            if "record-" in str(path):
                visits[len(chat.messages) // 2] += 1
            return function(path, *arguments, **options)

        return call

    monkeypatch.setattr(os, "stat", counted(os.stat))
    monkeypatch.setattr(os, "utime", counted(os.utime))
    monkeypatch.setattr(quota, "scan", lambda root: [])  # the folder's rescan runs on a timer
    chat.talk(40)
    assert 0 < max(visits.values()) == max(visits[turn] for turn in range(10))


def test_the_quota_takes_an_idle_conversation_first_and_shortens_each_from_its_end(
    folder, tmp_path
):
    resumed = Chat(folder, "resumed")
    idle = Chat(folder, "idle")
    resumed.talk(9)
    idle.talk(3)
    resumed.talk()
    left = []
    for _ in range(13):
        prune_one_file(tmp_path)
        left.append((idle.turns_after_a_restart(), resumed.turns_after_a_restart()))
    assert left == [(2, 10), (1, 10)] + [(0, turns) for turns in range(10, -1, -1)]


def test_pruning_by_age_spares_the_old_turns_of_a_live_conversation(folder, tmp_path):
    live = Chat(folder, "live")
    idle = Chat(folder, "idle")
    live.talk(9)
    idle.talk(3)
    for entry in quota.scan(tmp_path):
        os.utime(entry.path, (1, 1))
    live.talk()
    quota.prune(quota.scan(tmp_path), 1 << 30, before_ns=time.time_ns() - 3600 * 10**9)
    assert (live.turns_after_a_restart(), idle.turns_after_a_restart()) == (10, 0)


@pytest.mark.parametrize("pruned", [1, 7, 12])
def test_the_next_turn_writes_pruned_ancestors_again(folder, tmp_path, pruned):
    chat = Chat(folder)
    chat.talk(12)
    for _ in range(pruned):
        prune_one_file(tmp_path)
    assert chat.turns_after_a_restart() == 12 - pruned
    chat.talk()
    assert chat.turns_after_a_restart() == 13


@pytest.mark.parametrize("turn", [0, 5, 10])
def test_a_gap_among_the_ancestors_is_mended_in_a_few_turns(folder, turn):
    chat = Chat(folder)
    chat.talk(12)
    chat.file_of(turn).unlink()
    assert chat.turns_after_a_restart() == turn
    chat.talk(5)
    assert chat.turns_after_a_restart() == 17


def test_files_that_only_look_like_records_are_pruned_too(tmp_path):
    group = tmp_path / "model" / "key"
    files.write(group / "record-loop.safetensors", {}, {"parent": "key/record-loop.safetensors"})
    files.write(group / "record-odd.safetensors", {}, {"parent": 1})
    (group / "record-empty.safetensors").touch()
    (group / "record-huge.safetensors").write_bytes(b"\xff" * 20)
    os.mkfifo(group / "record-pipe.safetensors")
    assert quota.prune(quota.scan(tmp_path), 0) == 0
    assert not group.exists()


def test_a_record_of_version_1_is_saved_under_the_same_name(tmp_path):
    shutil.copytree(FIXTURES / "disk-v1" / "states", tmp_path / "states")
    [path] = tmp_path.glob("states/*/*/record-*")
    binding = path.parent.parent.name.removeprefix("v1-")
    folder = Folder(tmp_path / "states", binding, {}, 1 << 30, 1 << 30)
    [record] = Records(folder).load(bytes.fromhex(path.parent.name), space="")
    path.unlink()
    Records(folder).save(record)
    folder.close()
    assert list(path.parent.iterdir()) == [path]
