"""Ministral 3 and Devstral 2: a Llama whose queries grow with their position.

The type `mistral3` puts a vision tower beside such a model, or beside a plain Mistral.
"""

from dataclasses import replace

from ..config_values import Config
from ..rope import rope_dictionary
from ..spec import ModelSpec
from . import mistral, parts
from .family import Family

_DEFAULTS = {"max_position_embeddings": 131_072, "rms_norm_eps": 1e-5}


def read(config: Config) -> ModelSpec:
    if config["model_type"] == "ministral3" and not rope_dictionary(config):
        raise KeyError("rope_parameters")
    spec = mistral.read(parts.with_defaults(config, _DEFAULTS))
    # A multimodal config may say at one level that the output matrix is tied, and at the other not.
    return replace(spec, tied_by_files=parts.may_be_tied(config))


FAMILY = Family(
    read=read,
    options={"model_type": ("ministral3", "mistral3", "mistral", "llama")},  # of the text model
    generic_options=("model_type", "layer_types", "rope_parameters", "rope_scaling"),
    other_formats_are_generic=True,
)
