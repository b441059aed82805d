"""Names all that a saved state depends on. A server sees only the files of its own binding."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from twinkv_common.model.layers import Attention
from twinkv_common.model.packed_kv import has_packed_kv
from twinkv_common.model.sizing import Limits
from twinkv_common.model.spec import ModelSpec

from .files import write_private

_CONFIG_FILES = ("config.json", "tokenizer.json", "tokenizer.model", "tokenizer_config.json")
_SHA256_DIGITS = 64


def precision(spec: ModelSpec, limits: Limits, device: str) -> str:
    """How states are computed. The text is hashed, so any change to it orphans saved states."""
    parts: list[str] = [limits.dtype]
    if spec.packing_name:
        parts.append(spec.packing_name)
    if has_packed_kv(spec):
        parts.append("8-bit KV")
    if spec.mtp:
        parts.append("mtp")
    if spec.loaded_head and spec.loaded_head.offset_in_files:
        parts.append("head with offsets")  # its KV differs if the norms' 1 is added again
    # States that were saved without one of these options in force are wrong for the same files.
    mixers = (layer.mixer for layer in spec.all_layers)
    rotations = {mixer.rope.disk_key for mixer in mixers if isinstance(mixer, Attention)}
    parts += sorted(rotations - {""})
    if spec.generic:
        parts.append(spec.generic.code)
    if limits.deterministic:
        # Another device, or other shapes, would give other bits.
        if limits.tp_size > 1:
            device += f" x{limits.tp_size}"
        parts.append(f"deterministic in {limits.chunk} of {limits.ctx} on {device}")
    return ", ".join(parts)


def binding(folder: Path, weights: list[Path], template: str, precision: str, memos: Path) -> str:
    """A hash of the model's files, its template and its precision. `memos` keeps file digests."""
    configs = [_digest(folder / name) for name in _CONFIG_FILES if (folder / name).exists()]
    with ThreadPoolExecutor(4) as pool:
        digests = list(pool.map(lambda path: _remembered_digest(path, memos), weights))
    return _short_hash(json.dumps([digests, configs, template, precision]))


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _remembered_digest(path: Path, memos: Path) -> str:
    """Weights are read whole once. Any write to them changes their ctime, which cannot be set."""
    stat = path.stat()
    identity = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    memo = memos / _short_hash(repr(identity))
    with suppress(OSError, ValueError):
        digest = memo.read_text("ascii")
        if len(digest) == _SHA256_DIGITS:
            return digest
    digest = _digest(path)
    with suppress(OSError):
        write_private(memo, digest.encode())
    return digest
