"""What the server reads of safetensors files before an engine loads them."""

import os
import re
from collections.abc import Container, Iterable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from twinkv_common.errors import StartupError
from twinkv_common.model.head_norms import with_stored_offsets
from twinkv_common.model.layout import USUAL_LAYOUT, Layout
from twinkv_common.model.spec import ModelSpec
from twinkv_common.model.stored_tensors import StoredTensor, StoredTensors
from twinkv_common.model.stored_weights import is_mlx_conversion

from .gguf import refuse_gguf_name

_WEIGHTS = re.compile(r"model[^/]*\.safetensors")
_FLOAT_TYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
_SHARD = re.compile(r"-(\d+)-of-(\d+)\.safetensors$")


def whole_set_of_shards(filenames: Iterable[str]) -> list[str]:
    """The files that mlx-lm would read, or none unless they are one model with no shard missing."""
    names = sorted(filter(_WEIGHTS.fullmatch, filenames))
    shards = [(int(match[1]), int(match[2])) for match in map(_SHARD.search, names) if match]
    if "model.safetensors" in names:
        shards.append((1, 1))
    whole = [(number, len(shards)) for number in range(1, len(shards) + 1)]
    return names if shards and sorted(shards) == whole else []


def check_header(path: Path) -> None:
    try:
        with safe_open(path, framework="numpy"):
            pass
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is missing or damaged ({error}): get it again") from error


def holds_mtp_head(path: Path, layout: Layout = USUAL_LAYOUT) -> bool:
    """A damaged file is refused."""
    check_header(path)
    return layout.head_matrix in StoredTensors(layout, [path])


def head_file(path: Path, layout: Layout = USUAL_LAYOUT) -> Path:
    """The file that `--mtp-head` means. A head may be published as a folder of its own."""
    if os.path.isdir(path):
        files = sorted(path.glob("*.safetensors"))
        holders = [file for file in files if holds_mtp_head(file, layout)]
        if not holders:
            raise StartupError(
                f"{path} has no MTP head: give the original's file that has mtp.* as --mtp-head"
            )
        if len(holders) > 1:
            raise StartupError(
                f"{path} has {len(holders)} files with an MTP head: give one file as --mtp-head"
            )
        return holders[0]
    refuse_gguf_name(str(path), path)
    return path


def with_head_norms(spec: ModelSpec, stored: StoredTensors, indexed: Container[Path]) -> ModelSpec:
    """The spec, with the MTP head's norms as the files hold them. `indexed` are the model's own."""
    converted = is_mlx_conversion(spec, stored)
    [head_matrix] = stored[spec.layout.head_matrix].pieces
    if not converted and head_matrix.path in indexed:  # no converter has touched this head
        return spec
    return with_stored_offsets(spec, lambda name: _floats(stored[name]), converted)


def _floats(vector: StoredTensor) -> list[float]:
    """safetensors reads bfloat16 into NumPy only with a package that a Mac does not install."""
    [entry] = vector.pieces
    data = np.fromfile(entry.path, np.uint8, entry.nbytes, offset=entry.offset)
    if entry.dtype == "BF16":  # the upper half of a float32
        return list(map(float, (data.view("<u2").astype(np.uint32) << 16).view(np.float32)))
    if entry.dtype not in _FLOAT_TYPES:
        raise StartupError(f"{entry.name} is {entry.dtype}: use a head whose norms are floats")
    return list(map(float, data.view(_FLOAT_TYPES[entry.dtype])))
