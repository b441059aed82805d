"""Finds a chat template's text. It is hashed into the disk cache's binding, so is never tidied."""

import json
import logging
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import jinja2

from twinkv_common.errors import StartupError

from ..model_files import ModelFiles, read_text

log = logging.getLogger("twinkv")

BUNDLED = Path(__file__).parent / "bundled"  # each file is named after a `model_type`
_JINJA_TAG = re.compile(r"\{[{%#]")
_TEMPLATE_KEY = re.compile(r"""\bchat_template\W?\s*:|["']template["']\s*:""")


def template_source(files: ModelFiles, override: Path | None) -> str | None:
    """The template in `override`, or else the model's own, or else twinkv's for its family."""
    if override:
        return read_template(override)
    path = files.folder / "chat_template.jinja"
    if path.exists():
        return read_template(path)
    for name in ("tokenizer_config.json", "chat_template.json"):
        templates = _by_name(files.settings(name).get("chat_template"))
        if "default" in templates:
            return templates["default"]
    return _bundled_template(files.settings("config.json").get("model_type"))


def _bundled_template(model_type: object) -> str | None:
    for path in BUNDLED.glob("*.jinja"):
        if path.stem == model_type:
            log.info("this model has no chat template, so twinkv's own for %s is used", path.stem)
            return read_text(path)
    return None


def read_template(path: Path) -> str:
    """A Jinja file's text, or the template in a JSON file, whatever the file is called.

    JSON that holds a template is valid Jinja too, and would wrap every prompt in its other text.
    """
    text = read_text(path)
    try:
        document = json.loads(text)
    except ValueError as error:
        before_first_tag, *_ = _JINJA_TAG.split(text, maxsplit=1)
        if _TEMPLATE_KEY.search(before_first_tag):
            raise StartupError(f"{path} is not valid JSON ({error}): correct it") from error
        _check_pasted(path, text)
        return text
    if isinstance(document, dict):
        document = document.get("chat_template")
    templates = _by_name(document)
    if not templates:
        raise StartupError(
            f'{path} is JSON with no "chat_template": give a file that has one, or a Jinja file'
        )
    if "default" in templates:
        return templates["default"]
    if len(templates) > 1:
        raise StartupError(
            f'{path} has the templates {list(templates)}: name the one to use "default"'
        )
    [only] = templates.values()
    return only


def _check_pasted(path: Path, text: str) -> None:
    """What an editor or a web page leaves around a template would be part of every prompt."""
    if text.lstrip().startswith("```") and text.rstrip().endswith("```"):
        log.warning(
            "%s is in a Markdown fence, which prompts will have: delete its first and last lines",
            path,
        )
    template = text.rstrip()
    if template.endswith("%}") and not template.endswith("-%}"):
        # Jinja drops one newline after a block's tag, and one at the end of the file.
        ending = text.removeprefix(template).replace("\r\n", "\n").replace("\r", "\n")
        stray = ending.removeprefix("\n").removesuffix("\n")
        if stray:
            log.warning("%s ends in blank space, so every prompt will end in %r", path, stray)
    line = _line_with_stray_spaces(text)
    if line:
        log.warning(
            "line %d of %s has spaces after its last tag, so prompts will have them and a newline",
            line,
            path,
        )


def _line_with_stray_spaces(text: str) -> int | None:
    """Jinja drops the newline after a block's tag or a comment only if no space comes between."""
    with suppress(jinja2.TemplateSyntaxError):  # which compiling the template reports
        for (_, before, _), (line, kind, data) in pairwise(jinja2.Environment().lex(text)):
            follows_tag = before in ("block_end", "comment_end")
            if follows_tag and kind == "data" and re.match(r"[ \t]+\n", data):
                return line
    return None


def _by_name(value: object) -> dict[str, str]:
    """transformers stores one template as text, and several as a list or a mapping."""
    if isinstance(value, str):
        return {"default": value}
    if isinstance(value, list):
        entries = [entry for entry in value if isinstance(entry, dict)]
        value = {str(entry.get("name")): entry.get("template") for entry in entries}
    if not isinstance(value, dict):
        return {}
    return {name: text for name, text in value.items() if isinstance(text, str)}
