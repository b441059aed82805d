"""Compiles a chat template, with the additions to Jinja that transformers defines."""

import json
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from twinkv_common.errors import StartupError


def compile_template(source: str) -> jinja2.Template:
    # A template is a program that comes with a downloaded model, so it runs in Jinja's sandbox.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = _strftime_now
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(
            f"line {error.lineno} of the chat template is not valid Jinja ({error.message}):"
            " pass a correct one with --chat-template"
        ) from error


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks a reply for training, and renders as its body."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)  # Skip the tag's name.
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, and models are trained with neither."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(form: str) -> str:
    return datetime.now().astimezone().strftime(form)
