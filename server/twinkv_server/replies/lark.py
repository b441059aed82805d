"""Writes a grammar in llguidance's form of Lark, with control strings as their tokens."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..tokenizing.tokenizer import Tokenizer
from .schemas import Schema, branches, listed, properties, rebased

ANYTHING = "/(?s:.*)/"
# With free whitespace, a small model can fill its whole reply with it.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Lark:
    """Each method returns an expression, and defines the rules that it needs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def literal(self, text: str) -> str:
        controls = self._tokenizer.vocabulary.controls
        parts = filter(None, self._tokenizer.split(text))
        return " ".join(
            f"<[{controls[part]}]>" if part in controls else _quoted(part) for part in parts
        )

    def either(self, options: Iterable[str]) -> str:
        return self._define("rule_{}", " | ".join(options))

    def text_until(self, end: str, text: str = ANYTHING) -> str:
        """Text, up to and including the first `end`."""
        before, *rest = self._tokenizer.split(end)
        if not rest:
            return self._define("rule_{}", f"{text} {_quoted(end)}", "[lazy]")
        # No text matches a control token, so the first one ends it.
        head = self._define("TEXT_{}", f"{text} {_quoted(before)}" if before else text)
        return f"{head} {self.literal(''.join(rest))}"

    def json(self, schema: Schema, strict: bool) -> str:
        options = _COMPACT | {"lenient": not strict, "coerce_one_of": not strict}
        return self._define("rule_{}", f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def arguments(self, schema: Schema, strict: bool) -> str:
        return self.json(schema if "$ref" in schema else {"type": "object", **schema}, strict)

    def parameters(
        self, schema: Schema, strict: bool, opening: Callable[[str, bool], str], closing: str
    ) -> str:
        """Arguments as tagged bare values. `opening` takes a name, and whether it is a string."""
        if not schema:
            forms = (map(self.literal, opening("\0", kind).split("\0")) for kind in (True, False))
            start = self.either(dict.fromkeys(' /[^>"\\n]+/ '.join(form) for form in forms))
            return f"({start} {self.text_until(closing)})*"

        def value(name: str, own: Schema) -> Iterator[str]:
            if own.get("type", "string") == "string":
                # The parser would end the value at a closing tag.
                tag = re.escape(closing.strip()).replace("/", "\\/")
                text = f"({_string_text(own)} & ~/(?s:.*){tag}(?s:.*)/)"
                yield f"{self.literal(opening(name, True))} {self.text_until(closing, text)}"
            if own.get("type") != "string" and (
                "type" in own or opening(name, True) != opening(name, False)
            ):
                whole = {**rebased(own, "root"), "$defs": {"root": rebased(schema, "root")}}
                head, tail = self.literal(opening(name, False)), self.literal(closing)
                yield f"{head} {self.json(whole, strict)} {tail}"

        def members(whole: Schema) -> Iterator[str]:
            for name, own in properties(whole).items():
                options = [
                    option for branch in branches(own, schema) for option in value(name, branch)
                ]
                yield self.either(options) + ("" if name in listed(whole, "required") else "?")

        return self.either(" ".join(members(whole)) or '""' for whole in branches(schema, schema))

    def _define(self, pattern: str, body: str, attribute: str = "") -> str:
        name = pattern.format(len(self._rules))
        self._rules.append(f"{name}{attribute}: {body}")
        return name


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _string_text(schema: Mapping[str, Any]) -> str:
    if values := listed(schema, "enum"):
        return f"({' | '.join(map(_quoted, values))})"
    text = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    if isinstance(pattern := schema.get("pattern"), str):
        before, after = (
            "" if anchored else "(?s:.*)" for anchored in (pattern[:1] == "^", pattern[-1:] == "$")
        )
        core = pattern.removeprefix("^").removesuffix("$").replace("\\/", "/").replace("/", "\\/")
        text = f"({text} & /{before}(?:{core}){after}/)"
    return text
