"""Ministral 3 and Devstral 2: a Llama whose queries grow with their position.

The type `mistral3` puts a vision tower beside such a model, or beside a plain Mistral.
"""

from dataclasses import replace

from ..options import UNSET, Options
from ..rope import rope_dictionary
from ..spec import ModelSpec
from . import llama, parts
from .parts import Config

OPTIONS: Options = {
    "model_type": ("ministral3", "mistral3", "mistral", "llama"),  # of the text model
    "sliding_window": UNSET,
}

_DEFAULTS = {"max_position_embeddings": 131_072, "rms_norm_eps": 1e-5}


def read(config: Config) -> ModelSpec:
    if config["model_type"] == "ministral3" and not rope_dictionary(config):
        raise KeyError("rope_parameters")
    # A multimodal config may say at one level that the output matrix is tied, and at the other not.
    return replace(llama.read(parts.with_defaults(config, _DEFAULTS)), tied_by_files=True)
