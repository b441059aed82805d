"""The real coding agents, from npm, each through two tasks in one conversation.

Run with `pytest -m slow -s` to see each one's share of computed tokens.
"""

import json
import os
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.models import CACHE_DIR, SMOLLM2
from twinkv_server.commands.launch import AGENTS
from twinkv_server.model_files import ModelFiles

pytestmark = pytest.mark.slow
VERSIONS = {"claude": "2.1.358", "codex": "0.177.3", "opencode": "1.19.5", "kilo": "7.7.7"}
LOOPBACK_ONLY = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture(scope="module")
def programs():
    assert shutil.which("npm"), "these tests need Node.js and npm"
    folder = CACHE_DIR / "agents"
    packages = [f"{AGENTS[agent].npm_package}@{version}" for agent, version in VERSIONS.items()]
    subprocess.run(
        ["npm", "install", "--no-audit", "--no-fund", "--prefix", folder, *packages], check=True
    )
    return folder / "node_modules" / ".bin"


def isolation():
    probe = [*LOOPBACK_ONLY, "true"]
    works = (
        shutil.which("unshare")
        and not subprocess.run(probe, capture_output=True, check=False).returncode
    )
    return LOOPBACK_ONLY if works else []


@pytest.mark.parametrize("agent", VERSIONS)
def test_two_tasks_recompute_no_history(agent, programs, tmp_path):
    ModelFiles.find(SMOLLM2)  # its tokenizer, while there is a network
    subprocess.run(
        [*isolation(), sys.executable, "-m", "tests.agents.drive", agent, programs, tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        check=True,
    )
    result = json.loads((tmp_path / "result.json").read_text())
    for number, task in enumerate(result["tasks"], 1):
        assert (task["code"], task["wrote"]) == (0, True), task
        assert f"Finished {number}." in task["out"]
    assert result["saw_notes"]
    turns = [turn for turn in result["turns"] if turn["main"]]
    assert len(turns) == 10
    for number, (before, turn) in enumerate(pairwise(turns), 1):
        prompt = before["cached"] + before["prefilled"]
        if agent == "claude" and number % 5 == 4:
            # It replays `cd PROJECT && wc` as `wc`. That is visible, and costs that one reply.
            assert turn["cached"] >= prompt - 2 and "has changed" in turn["reason"]
        else:
            assert (turn["cached"], turn["reason"]) == (prompt + before["sampled"] - 1, None)
    computed = sum(turn["prefilled"] for turn in result["turns"])
    sent = sum(turn["cached"] + turn["prefilled"] - turn["hidden"] for turn in result["turns"])
    print(
        f"\n{agent}: {computed} computed of {sent} sent, "
        f"{computed / sent:.1%}; first turn {turns[0]['prefilled']}"
    )
