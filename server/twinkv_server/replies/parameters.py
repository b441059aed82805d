"""Reads the parameters that a dialect writes as bare text between tags, rather than as JSON."""

import re
from typing import Any

from .calls import CallBuilder, dump_json, load_json
from .reader import MalformedError, Parser, Reader, Sink
from .schemas import JSON_TYPES

PARAMETER_NAME = re.compile(r'[^>"\n]*')

# Qwen3.5's template writes these values as Python does, so its models may too.
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}


def stream_value(
    reader: Reader, closer: str, next_tags: tuple[str, ...], sink: Sink
) -> Parser[None]:
    """Pass on a value, and consume its closing tag.

    A value may itself contain that tag, so it ends only where one of `next_tags` follows.
    """
    while (yield from reader.stream_until((closer,), sink)):
        space = yield from reader.read_space()
        if (yield from reader.peek(*next_tags)):
            return
        sink(closer + space)
    raise MalformedError


class BareValue:
    """Writes one bare value to a call as JSON, typed by the tool's schema.

    The value streams if the schema leaves no doubt of its type. Otherwise it is held to its end.
    """

    def __init__(self, call: CallBuilder, types: set[str]) -> None:
        """`types` are the JSON types that the schema allows. An empty set allows any."""
        self._call = call
        self._types = types
        self._parts: list[str] = []
        self._characters = 0
        self._stream: Sink | None = None

    def write(self, text: str) -> None:
        self._parts.append(text)
        self._characters += len(text)
        if self._stream:
            self._stream(text)
        elif self._characters > len("null"):  # A shorter value may still turn out to be null.
            self._start_streaming_if_certain()

    def close(self) -> None:
        if not self._stream:
            self._call.write(dump_json(self._typed("".join(self._parts))))
        elif "string" in self._types:
            self._call.write('"')
        else:
            # The value must be valid on its own, or `[], "other": []` would add a parameter.
            load_json("".join(self._parts))

    def _start_streaming_if_certain(self) -> None:
        if self._types - {"null"} == {"string"}:
            self._call.write('"')
            self._stream = self._call.write_escaped
        elif self._types and self._types <= {"array", "object"}:
            self._stream = self._call.write
        else:
            return
        self._stream("".join(self._parts))

    def _typed(self, text: str) -> Any:
        """The value that the text spells as JSON, or the text itself where a string is meant."""
        try:
            value = load_json(_PYTHON_LITERALS.get(text.strip(), text))
        except MalformedError:
            return text
        if isinstance(value, str):
            return text  # Strings are written without quotes, so these are part of the value.
        if "string" in self._types and not self._allows(JSON_TYPES[type(value)]):
            return text
        return value

    def _allows(self, json_type: str) -> bool:
        return json_type in self._types or (json_type == "integer" and "number" in self._types)
