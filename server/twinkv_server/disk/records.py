"""The ledger's records on disk: a file for each, with what it adds to the one before."""

import hashlib
import json
import threading
import time
from array import array
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from twinkv_common.history.ledger import Record, Setting
from twinkv_common.history.visible import Link

from .folder import Folder


class Records:
    """The core's `RecordStore`. A record's name is its path within the folder."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._names: WeakKeyDictionary[Record, str] = WeakKeyDictionary()
        self._loaded: WeakValueDictionary[str, Record] = WeakValueDictionary()

    def save(self, record: Record) -> None:
        self._folder.later(self._save, record)

    def load(self, key: bytes, space: str) -> list[Record]:
        names = [f"{key.hex()}/{n}" for n in self._folder.names(key.hex()) if n[:7] == "record-"]
        loaded = (self._load(n, space) for n in sorted(names) if n.endswith(".safetensors"))
        return list(filter(None, loaded))

    def _save(self, record: Record) -> None:
        """Its ancestors are marked as used, or written again if they have been pruned."""
        parent, now = None, time.time_ns()
        for depth, one in enumerate(reversed(list(record.lineage()))):
            with self._lock:
                name = self._names.get(one)
            if not name or not (self._folder.path / name).exists():
                tokens, about = np.array(one.new_tokens, "<i4"), _describe(one, parent)
                digest = hashlib.sha256(json.dumps(about).encode() + tokens.tobytes()).hexdigest()
                name = name or f"{one.new_links[-1].key.hex()}/record-{digest[:32]}.safetensors"
                self._folder.write_now(self._folder.path / name, {"tokens": tokens}, about)
                self._remember(one, name)
            self._folder.touch(self._folder.path / name, now - 100 * depth)
            parent = name

    def _load(self, name: str | None, space: str) -> Record | None:
        unknown, record = [], None
        while name and not (record := self._loaded.get(name)):
            if not (content := self._folder.read(self._folder.path / name)):
                return None
            unknown.append((name, *content))
            name = content[1]["parent"]
        for name, arrays, about in reversed(unknown):
            ahead = None if about["next_cut"] is None else frozenset(about["next_cut"])
            # A slid context comes back in its tenant's space, where it is computed exactly.
            setting = Setting(space, frozenset(about["cut"]), ahead)
            links, tokens = tuple(map(_link, about["links"])), array("i", arrays["tokens"].tolist())
            self._remember(
                record := Record(record, links, tokens, about["computed"], setting), name
            )
        return record

    def _remember(self, record: Record, name: str) -> None:
        with self._lock:
            self._names[record] = name
            self._loaded[name] = record


def _describe(record: Record, parent: str | None) -> dict[str, Any]:
    ahead = record.setting.next_cut
    return {
        "parent": parent,
        "computed": record.computed,
        "cut": sorted(record.setting.cut),
        "next_cut": None if ahead is None else sorted(ahead),
        "links": [
            {
                "key": link.key.hex(),
                "index": link.index,
                "is_reply": link.is_reply,
                "asides": [digest.hex() for digest in link.droppable_digests],
                "trailing": [digest.hex() for digest in link.trailing_digests],
                "verbatim": link.verbatim and link.verbatim.hex(),
                "echoes": sorted(link.echoes),
            }
            for link in record.new_links
        ],
    }


def _link(given: dict[str, Any]) -> Link:
    return Link(
        bytes.fromhex(given["key"]),
        given["index"],
        given["is_reply"],
        tuple(map(bytes.fromhex, given["asides"])),
        tuple(map(bytes.fromhex, given["trailing"])),
        given["verbatim"] and bytes.fromhex(given["verbatim"]),
        frozenset(given["echoes"]),
    )
