"""The replay of recorded traffic, on a small trace whose right figures can be worked out."""

import json
import tarfile

import pytest

from bench.replay import Setup, measure, rank_by_last_use
from bench.trace_files import read_traces
from twinkv_common.cache.eviction import rank_by_role

HEAD = list(range(200))


def request(seconds, blocks):
    return {"t": seconds, "type": "n", "in": 64 * len(blocks), "out": 10, "hash_ids": blocks}


@pytest.fixture
def folder(tmp_path):
    """Thirty turns of ten blocks, a subagent, and then an edit in the middle of the history."""
    turns = [request(30 * n, HEAD + list(range(1000, 1010 + 10 * n))) for n in range(30)]
    subagent = {"t": 40, "type": "subagent", "requests": [request(1, [5000, 5001])]}
    edit = request(1000, [*HEAD, *range(1000, 1155), 9999])
    trace = {"block_size": 64, "tool_tokens": 64 * 200, "requests": [*turns, subagent, edit]}
    (tmp_path / "plain.json").write_text(json.dumps(trace))
    with tarfile.open(tmp_path / "more.tar.xz", "w:xz") as archive:
        archive.add(tmp_path / "plain.json", "packed.json")
    return tmp_path


def test_files_and_archives_are_read_and_the_ideal_is_each_new_block_once(folder):
    totals = measure(read_traces(folder, subagents=True), Setup(1, 500_000, 0), rank_by_role)
    assert (totals.requests, totals.ideal) == (2 * 32, 2 * 64 * (200 + 300 + 2 + 1))
    assert totals.computed - totals.ideal == 2 * 5 * 64  # from the end of the turn before the edit


def test_a_tight_cache_loses_only_the_edit_and_the_disk_makes_up_for_a_tighter_one(folder):
    traces = read_traces(folder, subagents=False)

    def loss(setup, rank=rank_by_role):
        totals = measure(traces, setup, rank)
        return totals.computed - totals.ideal

    edits = 2 * 155 * 64  # from the end of the head
    assert loss(Setup(2, 90_000, 0)) <= edits < loss(Setup(2, 90_000, 0), rank_by_last_use)
    assert loss(Setup(2, 45_000, 500_000)) <= edits < loss(Setup(2, 45_000, 0))
