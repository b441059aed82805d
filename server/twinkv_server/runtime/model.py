"""Everything about a model but its weights: tokenizer, template, stop tokens, sampling defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinkv_common.engine import Sampling
from twinkv_common.errors import StartupError
from twinkv_common.model.spec import ModelSpec

from ..model_files import ModelFiles
from ..replies.grammar import Grammars
from ..templates.jinja import template_source
from ..templates.template import ChatTemplate
from ..tokenizing.tokenizer import Tokenizer
from ..tokenizing.vocabularies import load_vocabulary

_DEFAULTS = {  # with the range that each may take
    "temperature": (0, 100),
    "top_k": (0, 2**24),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


@dataclass(frozen=True)
class Model:
    name: str
    spec: ModelSpec
    tokenizer: Tokenizer
    template: ChatTemplate | None
    stop_tokens: frozenset[int]
    sampling: Sampling
    grammars: Grammars

    @staticmethod
    def load(files: ModelFiles, chat_template: Path | None = None) -> "Model":
        config = files.settings("tokenizer_config.json")
        tokenizer = Tokenizer(load_vocabulary(files.folder, config))
        if len(tokenizer.vocabulary.pieces) > files.spec.vocab:
            raise StartupError("the tokenizer has more tokens than the model: use the model's own")
        special = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, dict | str)
        }
        source = template_source(files, chat_template)
        generation, model_config = map(files.settings, ("generation_config.json", "config.json"))
        stops = {tokenizer.vocabulary.controls.get(special.get("eos_token", ""))}
        for settings in (generation, model_config, model_config.get("text_config", {})):
            eos = settings.get("eos_token_id")
            stops.update(eos if isinstance(eos, list) else [eos])
        stop_tokens = frozenset(token for token in stops if token is not None)
        return Model(
            files.name,
            files.spec,
            tokenizer,
            None if source is None else ChatTemplate(source, tokenizer, special),
            stop_tokens,
            _default_sampling(generation),
            Grammars(tokenizer, files.spec.vocab, stop_tokens),
        )


def _default_sampling(generation: Mapping[str, Any]) -> Sampling:
    given = {key: generation[key] for key in _DEFAULTS if generation.get(key) is not None}
    for key, value in given.items():
        low, high = _DEFAULTS[key]
        if (
            not isinstance(value, int if key == "top_k" else int | float)
            or not low <= value <= high
        ):
            raise StartupError(f"{key} is {value!r} in generation_config.json: use {low} to {high}")
    if generation.get("do_sample") is False:
        given["temperature"] = 0
    return Sampling(**given)
