"""Names all that a saved state depends on. A server sees only the files of its own binding."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from twinkv_common.model.sizing import Limits
from twinkv_common.model.spec import ModelSpec

from .files import write_private

_SETTINGS = ("config.json", "tokenizer.json", "tokenizer.model", "tokenizer_config.json")


def precision(spec: ModelSpec, limits: Limits, device: str) -> str:
    packed = f", {spec.bits}-bit" if spec.bits else ""
    # Another device, or other shapes, would give other bits.
    exact = f", deterministic in {limits.chunk} of {limits.ctx} on {device}" * limits.deterministic
    return f"{limits.dtype}{packed}{', mtp' * spec.mtp}{exact}"


def binding(folder: Path, weights: list[Path], template: str, precision: str, memos: Path) -> str:
    settings = [_digest(folder / name) for name in _SETTINGS if (folder / name).exists()]
    with ThreadPoolExecutor(4) as pool:
        digests = list(pool.map(_remembered_digest, weights, [memos] * len(weights)))
    whole = json.dumps([digests, settings, template, precision])
    return hashlib.sha256(whole.encode()).hexdigest()[:32]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _remembered_digest(path: Path, memos: Path) -> str:
    """Weights are read whole once. Any write to them changes their ctime, which cannot be set."""
    s = path.stat()
    identity = repr([str(path.resolve()), s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns])
    memo = memos / hashlib.sha256(identity.encode()).hexdigest()[:32]
    with suppress(OSError, ValueError):
        if len(digest := memo.read_text("ascii")) == 64:
            return digest
    digest = _digest(path)
    with suppress(OSError):
        write_private(memo, digest.encode())
    return digest
