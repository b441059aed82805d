"""Writes a grammar in llguidance's form of Lark, with control strings as their tokens."""

import json
from collections.abc import Sequence

from ..tokenizing.tokenizer import Tokenizer
from .schemas import Schema

ANY_TEXT = "/(?s:.*)/"

# JSON is kept compact, because a small model can fill its whole reply with free whitespace.
_COMPACT_JSON = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Lark:
    """One grammar under construction, on the thread pool.

    Each method but `source` returns an expression, and defines the rules that it refers to.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._definitions: list[str] = []

    def source(self, start: str) -> str:
        """The whole grammar, with this expression as its start rule."""
        return "\n".join([f"start: {start}", *self._definitions])

    def literal(self, text: str) -> str:
        controls = self._tokenizer.vocabulary.controls
        symbols = []
        for part in self._tokenizer.split(text):
            if not part:
                continue
            if part in controls:
                symbols.append(f"<[{controls[part]}]>")
            else:
                symbols.append(quoted(part))
        return " ".join(symbols)

    def either(self, options: Sequence[str]) -> str:
        return self._define("rule", " | ".join(options))

    def text_until(self, end: str, text: str = ANY_TEXT) -> str:
        """Text that matches the terminal `text`, up to and including the first `end`."""
        before_control, *from_control = self._tokenizer.split(end)
        if not from_control:
            return self._define("rule", f"{text} {quoted(end)}", attribute="[lazy]")
        # A terminal never matches a control token, so the text stops there without being lazy.
        if before_control:
            text = f"{text} {quoted(before_control)}"
        terminal = self._define("TEXT", text)
        return f"{terminal} {self.literal(''.join(from_control))}"

    def json(self, schema: Schema, strict: bool) -> str:
        """JSON that follows a schema. Unless `strict`, unsupported keywords are ignored."""
        options = _COMPACT_JSON | {"lenient": not strict, "coerce_one_of": not strict}
        return self._define("rule", f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def json_arguments(self, schema: Schema, strict: bool) -> str:
        """A call's arguments, which are an object even if the schema does not say so."""
        if "$ref" not in schema:
            schema = {"type": "object", **schema}
        return self.json(schema, strict)

    def _define(self, prefix: str, body: str, attribute: str = "") -> str:
        """Lark takes a lower-case name for a rule, and an upper-case one for a terminal."""
        name = f"{prefix}_{len(self._definitions)}"
        self._definitions.append(f"{name}{attribute}: {body}")
        return name


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def error_summary(error: str) -> str:
    """The start of an llguidance error, whose later lines quote the grammar."""
    first_line, _, _ = error.partition("\n")
    return " ".join(first_line.split())[:300]
