"""Finds and compiles a chat template, in the Jinja dialect that transformers defines."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils

from twinkv_common.errors import StartupError

from ..model_files import ModelFiles, read_text

_DICT_METHODS = frozenset(dir(dict))
_OWN_OBJECTS = (jinja2.utils.Namespace, jinja2.runtime.LoopContext)


def template_source(files: ModelFiles, override: Path | None) -> str | None:
    own = files.folder / "chat_template.jinja"
    if override or own.exists():
        return read_text(override or own)
    for name in ("tokenizer_config.json", "chat_template.json"):
        found = files.settings(name).get("chat_template")
        if isinstance(found, list):
            found = {entry["name"]: entry["template"] for entry in found}.get("default")
        if isinstance(found, str):
            return found
    return None


def compile_template(source: str) -> jinja2.Template:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda form: datetime.now().astimezone().strftime(form)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(
            f"line {error.lineno} of the chat template is not valid Jinja ({error.message}):"
            " pass a correct one with --chat-template"
        ) from error


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Checking each `message.role` and `loop.last` is half the cost of rendering a long history."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_METHODS:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind in _OWN_OBJECTS and attribute[0] != "_" and hasattr(obj, attribute):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks a reply for training, and renders as its body."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
