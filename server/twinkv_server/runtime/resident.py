"""A process's memory."""

import re
from pathlib import Path

import psutil


def peak_resident_bytes(pid: int) -> int:
    """Without Linux's `/proc`, just what is resident now. `getrusage` counts a parent's peak."""
    status = Path(f"/proc/{pid}/status")
    found = status.exists() and re.search(r"VmHWM:\s*(\d+) kB", status.read_text())
    return int(found[1]) * 1024 if found else int(psutil.Process(pid).memory_info().rss)
