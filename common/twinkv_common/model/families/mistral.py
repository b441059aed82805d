"""Mistral, which is a Llama as far as its sliding window reaches, and is served that far."""

from dataclasses import replace

from ..config_values import Config
from ..spec import ModelSpec
from . import llama, parts


def read(config: Config) -> ModelSpec:
    spec = llama.read(config)
    window = parts.size(config, "sliding_window", default=spec.max_positions)
    return replace(spec, max_positions=min(spec.max_positions, window))


FAMILY = replace(llama.FAMILY, read=read)
