"""`twinkv cache`. It is safe beside running servers, for which a missing file is a miss."""

import json
import shutil
import time
from argparse import Namespace
from datetime import datetime
from pathlib import Path

from twinkv_common.errors import StartupError
from twinkv_common.model.sizing import show_bytes

from ..disk import quota
from ..paths import cache_dir
from .terminal import printable


def cache(flags: Namespace) -> None:
    root = quota.states_folder(cache_dir())
    entries = quota.scan(root)
    is_limited = flags.older_than is not None or flags.disk_cache is not None
    if is_limited != (flags.action == "prune"):
        raise StartupError(
            "`twinkv cache prune` needs --disk-cache or --older-than, and only it takes them"
        )
    before = sum(entry.size for entry in entries)
    if flags.action == "list":
        for folder in sorted(root.glob("*")):
            if own := [entry for entry in entries if entry.path.is_relative_to(folder)]:
                used = datetime.fromtimestamp(own[-1].used_ns / 1e9).strftime("%Y-%m-%d %H:%M")
                size = show_bytes(sum(entry.size for entry in own))
                print(f"{size:>10}  {len(own):6} files  used {used}  {_about(folder)}")
        print(f"{show_bytes(before):>10}  in {root}")
        return
    try:
        if flags.action == "prune":
            days = flags.older_than
            oldest = 0 if days is None else time.time_ns() - days * 86_400 * 10**9
            left = quota.prune(
                entries,
                before + 1 if flags.disk_cache is None else flags.disk_cache,
                before_ns=oldest,
            )
        else:
            left = quota.prune(entries, 0)
            for folder in root.glob("*"):
                shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise StartupError(f"cannot delete {error.filename} ({error.strerror})") from error
    print(f"deleted {show_bytes(before - left)}; {show_bytes(left)} is left in {root}")


def _about(folder: Path) -> str:
    try:
        about = json.loads((folder / quota.ABOUT).read_text())
        return printable(" ".join(f"{about['model']} ({about['precision']})".split()))
    except (OSError, ValueError, LookupError, TypeError):
        return printable(f"unknown ({folder.name})")
