"""The disk tier and the ledger at ten times the usual size: `python -m bench.disk_growth`.

Each figure is for one lookup, write, chat or turn, so it should stay flat. Times are CPU times.
"""

import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

from tests.support.disk import (
    Agent,
    chat_tokens,
    disk_bytes,
    open_folder,
    restorable,
    save_chat,
    states_in,
    wait_for_writes,
)
from tests.support.harness import Core, user
from twinkv_common.history.ledger import Ledger
from twinkv_server.disk import files
from twinkv_server.disk.records import Records

Figures = dict[str, float]

_MOST_RATIO = 2.5


def cpu_ms(work: Callable[[], object]) -> float:
    """On all threads, the writer's among them."""
    began = time.process_time()
    work()
    return (time.process_time() - began) * 1000


def crowded_block(root: Path, chats: int) -> Figures:
    """Short chats of two files each, all in one subfolder."""
    states = states_in(open_folder(root))
    for number in range(chats):
        save_chat(states, chat_tokens(number, 21 + number % 230))
    states.folder.close()
    restarted = states_in(open_folder(root))
    requests = [chat_tokens(chats + number, 2000) for number in range(21)]
    lookups = [cpu_ms(partial(restorable, restarted, tokens)) for tokens in requests]
    return {
        "ms of the first lookup, for 1,000 files": lookups[0] / (2 * chats) * 1000,
        "ms to look up a new chat": statistics.median(lookups),
    }


def shutdown(root: Path, chats: int) -> Figures:
    """The real core holds short chats of a hybrid, which part ways within their first block."""
    core = Core(recurrent=True, folder=open_folder(root), cache_bytes=1 << 30, chunk=256)
    for number in range(chats):
        core.ask(user(f"chat {number} " + "x" * (number % 200)), max_tokens=1)
    wait_for_writes(core.folder)
    return {"ms to save a chat at shutdown": cpu_ms(core.save) / chats}


def full_quota(root: Path, file_count: int) -> Figures:
    """Half the files are records. A tenth of the quota is then replaced."""
    folder = open_folder(root)
    ledger = Ledger(store=Records(folder))
    states = states_in(folder)
    chats = file_count // 10
    for number in range(chats):
        Agent(ledger, name=str(number)).talk(5)
        save_chat(states, chat_tokens(number, 1000))
        wait_for_writes(folder)
    folder.close()
    began = time.process_time()
    states = states_in(open_folder(root, quota_bytes=folder.used))
    start_ms = (time.process_time() - began) * 1000

    def save(number: int) -> None:
        save_chat(states, chat_tokens(number, 1000))
        wait_for_writes(states.folder)

    saves = [cpu_ms(partial(save, chats + number)) for number in range(chats // 5)]
    return {
        "ms of the scan at start, for 1,000 files": start_ms / file_count * 1000,
        "ms to save a chat at a full quota": statistics.mean(saves),
        "ms of the slowest such save": max(saves),
    }


def exact_history(root: Path, turns: int) -> Figures:
    folder = open_folder(root)
    ledger = Ledger(store=Records(folder))
    Agent(ledger, "exact").talk(turns)
    folder.close()
    return {
        "KiB of memory for an exact turn": ledger.nbytes / turns / 1024,
        "KiB of disk for an exact turn": disk_bytes(root) / turns / 1024,
    }


def torn_record(root: Path, turns: int) -> Figures:
    folder = open_folder(root)
    agent = Agent(Ledger(store=Records(folder)))
    agent.talk(turns)
    folder.close()
    first_reply = next(link for link in agent.links() if link.is_reply)
    for path in (folder.path / first_reply.key.hex()).iterdir():
        path.write_bytes(b"")
    ledger = Ledger(store=Records(open_folder(root)))
    with mock.patch.object(files, "read", wraps=files.read) as read:
        ledger.find(agent.links())
    return {"reads for each turn after a torn record": read.call_count / turns}


def identical_requests(root: Path, requests: int) -> Figures:
    folder = open_folder(root)
    ledger = Ledger(store=Records(folder))
    for number in range(requests):
        Agent(ledger).talk(call_id=str(number))
        wait_for_writes(folder)
    return {
        "KiB of memory after identical requests": ledger.nbytes / 1024,
        "KiB of disk after identical requests": disk_bytes(root) / 1024,
    }


_CASES: list[tuple[Callable[[Path, int], Figures], int, str]] = [
    (crowded_block, 586, "chats"),
    (shutdown, 200, "chats"),
    (full_quota, 2000, "files"),
    (exact_history, 30, "turns"),
    (torn_record, 20, "turns"),
    (identical_requests, 100, "requests"),
]


def main() -> None:
    logging.getLogger("twinkv").setLevel(logging.ERROR)  # a record is torn on purpose
    grown = []
    print(f"{'':42} {'usual size':>14} {'usual':>9} {'ten times':>9} {'ratio':>6}")
    for measure, size, unit in _CASES:
        with tempfile.TemporaryDirectory() as root:
            usual = measure(Path(root, "usual"), size)
            large = measure(Path(root, "large"), 10 * size)
        for name, figure in usual.items():
            ratio = large[name] / figure
            print(f"{name:42} {f'{size} {unit}':>14} {figure:9.2f} {large[name]:9.2f} {ratio:6.1f}")
            if ratio > _MOST_RATIO:
                grown.append(name)
    if grown:
        sys.exit(f"these grow: {'; '.join(grown)}")


if __name__ == "__main__":
    main()
