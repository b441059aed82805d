"""A model that is served with random weights, and so needs no file but its `config.json`."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from twinkv_common.model.families import read_config
from twinkv_common.model.formats import FORMATS, Format
from twinkv_common.model.spec import ModelSpec

from ..gguf import refuse_gguf_name
from ..model_files import ModelFiles, read_json
from ..paths import expand_home

_CONFIG = "config.json"
_HEAD_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")


def find_files(
    source: str, random_weights: bool, formats: Collection[Format] = FORMATS
) -> ModelFiles:
    """With random weights, `source` may also be the config itself."""
    if not random_weights:
        return ModelFiles.find(source, formats)
    path = expand_home(source)
    if not os.path.isfile(path):
        found = ModelFiles.find(source, formats)
        return _ConfigFolder(source, found.folder, _with_random_weights(found.spec), found.hub)
    refuse_gguf_name(source, path)
    spec = _with_random_weights(read_config(read_json(path), formats))
    if path.name == _CONFIG:
        return _ConfigFolder(source, path.parent, spec)
    return _LoneConfig(source, path, spec)


def declares_mtp_head(files: ModelFiles) -> bool:
    config = files.settings(_CONFIG)
    text_config = {**config, **config.get("text_config", {})}
    return any(text_config.get(key) for key in _HEAD_KEYS)


def _with_random_weights(spec: ModelSpec) -> ModelSpec:
    return replace(spec, random_weights=True)


@dataclass(frozen=True)
class _ConfigFolder(ModelFiles):
    """A model's folder, of which any weight files are ignored."""

    @property
    def name(self) -> str:
        """Every response has it, so that no client takes this for the real model."""
        return f"{super().name.removesuffix('.json')}-random-weights-replies-are-noise"

    def weights(self) -> list[Path]:
        return []

    def as_stored(self, weights: list[Path], mtp: bool = False) -> ModelSpec:
        return replace(self.spec, mtp=mtp)


@dataclass(frozen=True)
class _LoneConfig(_ConfigFolder):
    """A config under another name. Its neighbours may be other models', so `folder` is the file."""

    def settings(self, filename: str) -> dict[str, Any]:
        return read_json(self.folder) if filename == _CONFIG else {}
