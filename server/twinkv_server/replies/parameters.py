"""Parameters that a dialect writes as bare text, typed by the tool's schema."""

import json

from .calls import CallBuilder, load_json
from .reader import MalformedError, Reader, Sink, Step
from .schemas import JSON_TYPES

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template writes


class Value:
    """Writes one bare value as JSON: at once where its type is certain, else at its end."""

    def __init__(self, call: CallBuilder, types: set[str]) -> None:
        self._call, self._types = call, types
        self._held: list[str] = []
        self._size = 0
        self._stream: Sink | None = None

    def write(self, text: str) -> None:
        self._held.append(text)
        if self._stream:
            self._stream(text)
            return
        self._size += len(text)
        if self._size <= len("null"):
            return
        if self._types - {"null"} == {"string"}:
            self._call.write('"')
            self._stream = self._call.write_string
        elif self._types and self._types <= {"array", "object"}:
            self._stream = self._call.write
        if self._stream:
            self._stream("".join(self._held))

    def close(self) -> None:
        text = "".join(self._held)
        if self._stream and "string" in self._types:
            self._call.write('"')
            return
        if self._stream:
            load_json(text)  # on its own, or it could smuggle in another parameter
            return
        try:
            value = load_json(_PYTHON_WORDS.get(text.strip(), text))
        except MalformedError:
            value = text
        kind = JSON_TYPES[type(value)]
        fits = kind in self._types or (kind == "integer" and "number" in self._types)
        if isinstance(value, str) or ("string" in self._types and not fits):
            value = text
        self._call.write(json.dumps(value, ensure_ascii=False))


def read_value(reader: Reader, closer: str, followers: tuple[str, ...], sink: Sink) -> Step[None]:
    """A value ends at a closing tag only if the call goes on after it, so it may hold such tags."""
    while (yield from reader.until((closer,), sink)):
        space = yield from reader.space()
        if (yield from reader.peek(*followers)):
            return
        sink(closer + space)
    raise MalformedError
