"""One file of the disk tier: safetensors, written atomically, with a checksum of every byte."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.numpy

from twinkv_common.engine import Arrays

VERSION = 1
_BLANK = b"0" * 64
_FIELD = b'"checksum":"'


class DamagedError(Exception):
    pass


def write(path: Path, arrays: Arrays, about: Any = None) -> None:
    """There is no fsync, since a file that a power cut has torn fails its checksum."""
    metadata = {"twinkv": str(VERSION), "checksum": _BLANK.decode(), "about": json.dumps(about)}
    data = safetensors.numpy.save(dict(arrays), metadata)
    at, view = data.index(_FIELD) + len(_FIELD), memoryview(data)
    write_private(path, view[:at], _checksum(path, view, at), view[at + len(_BLANK) :])


def read(path: Path) -> tuple[Arrays, Any]:
    data = path.read_bytes()
    at = data.find(_FIELD) + len(_FIELD)
    if data[at : at + len(_BLANK)] != _checksum(path, memoryview(data), at):
        raise DamagedError("its checksum is wrong")
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return safetensors.numpy.load(data), json.loads(header["__metadata__"]["about"])


def write_private(path: Path, *parts: bytes | memoryview) -> None:
    make_private_folder(path.parent)
    descriptor, name = tempfile.mkstemp(".tmp", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(parts)
        os.replace(name, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(name)
        raise


def make_private_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def _checksum(path: Path, data: memoryview, at: int) -> bytes:
    """It covers the file's place too, so a sound file from elsewhere does not pass."""
    digest = hashlib.sha256("/".join(path.parts[-3:]).encode())
    for part in (data[:at], _BLANK, data[at + len(_BLANK) :]):
        digest.update(part)
    return digest.hexdigest().encode()
