"""Reads recorded agent traffic in the format of callanjfox/kv-cache-tester.

A trace has no text. Each request has its time, its size, and an id for each block of its prompt.
"""

import json
import tarfile
from array import array
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple


class Request(NamedTuple):
    seconds: float  # from the trace's start
    blocks: "array[int]"
    head_blocks: int  # how many of them are tools and system text


class Trace(NamedTuple):
    name: str
    block_tokens: int
    requests: list[Request]  # in order of time
    longest: int  # the most tokens in any prompt and its reply


def read_traces(folder: Path, subagents: bool) -> list[Trace]:
    """The traces in a folder's JSON files and tar archives."""
    traces = []
    for name, data in _files(folder):
        document = json.loads(data)
        if isinstance(document, dict) and "requests" in document:
            traces.append(_trace(name, document, subagents))
    return sorted((trace for trace in traces if trace.requests), key=lambda trace: trace.name)


def _files(folder: Path) -> Iterator[tuple[str, bytes]]:
    for path in sorted(folder.rglob("*")):
        if path.suffix == ".json":
            yield str(path), path.read_bytes()
        elif ".tar" in path.suffixes:
            with tarfile.open(path) as archive:
                for member in archive:
                    file = archive.extractfile(member)
                    if file and member.name.endswith(".json"):
                        yield f"{path}/{member.name}", file.read()


def _trace(name: str, document: dict[str, Any], subagents: bool) -> Trace:
    block_tokens = document["block_size"]
    renumbered: defaultdict[int, int] = defaultdict(count(1).__next__)  # ids become token ids
    agents = [document]
    if subagents:
        agents += [entry for entry in document["requests"] if entry.get("type") == "subagent"]
    requests = []
    longest = 0
    for agent in agents:
        head_tokens = agent.get("tool_tokens", 0) + agent.get("system_tokens", 0)
        for entry in agent["requests"]:
            if not entry.get("hash_ids"):
                continue
            longest = max(longest, entry["in"] + entry["out"])
            requests.append(
                Request(
                    seconds=agent.get("t", 0) + entry["t"],
                    blocks=array("i", (renumbered[block] for block in entry["hash_ids"])),
                    head_blocks=head_tokens // block_tokens,
                )
            )
    requests.sort(key=lambda request: request.seconds)
    return Trace(name, block_tokens, requests, longest)
