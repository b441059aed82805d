"""Tool calls under construction: what a dialect writes to, and the JSON that they share."""

import json
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from ..events import CallArguments, CallBroken, CallEnd, CallStart, Delta
from .reader import MalformedError, Reader, Sink, Step
from .schemas import Schema

# What has been sent cannot be taken back as text, so a call is held until it is whole or long.
_HELD_CHARACTERS = 200
_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<]*')
NAME = re.compile(r"[\w.:-]*")


class CallBuilder:
    """Turns one call after another into events. Only a valid call ever gets its last brace."""

    def __init__(
        self, tools: Mapping[str, Schema], id_prefix: str, emit: Callable[[Delta], None]
    ) -> None:
        self.tools, self._id_prefix, self._emit = tools, id_prefix, emit
        self._name = ""
        self._parts: list[str] = []
        self._size = self._sent = 0  # in characters, and in parts

    @property
    def is_out(self) -> bool:
        return bool(self._name) and self._size > _HELD_CHARACTERS

    def name(self, name: str) -> Schema:
        if name not in self.tools or self._name:
            raise MalformedError
        self._name = name
        if self.is_out:
            self._send()
        return self.tools[name]

    def write(self, text: str) -> None:
        """More of the arguments' JSON text, but for the closing brace."""
        if not text:
            return
        self._parts.append(text)
        self._size += len(text)
        if self.is_out:
            self._send()

    def write_string(self, text: str) -> None:
        """More of the inside of a JSON string."""
        self.write(json.dumps(text, ensure_ascii=False)[1:-1])

    def key(self, key: str) -> None:
        self.write(f"{', ' if self._parts else '{'}{json.dumps(key, ensure_ascii=False)}: ")

    def finish(self) -> None:
        parts = self._parts or ["{"]
        if not self._name or not isinstance(load_json("".join(parts) + "}"), dict):
            raise MalformedError
        self._parts = [*parts, "}"]
        self._send()
        self._emit(CallEnd())
        self._reset()

    def abandon(self) -> None:
        if self.is_out:
            self._emit(CallBroken())
        self._reset()

    def _send(self) -> None:
        if not self._sent:
            self._emit(CallStart(self._id_prefix + secrets.token_hex(12), self._name))
        if unsent := "".join(self._parts[self._sent :]):
            self._emit(CallArguments(unsent))
        self._sent = len(self._parts)

    def _reset(self) -> None:
        self._name, self._parts, self._size, self._sent = "", [], 0, 0


def load_json(text: str) -> Any:
    try:
        value = json.loads(text, parse_constant=_refuse)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # half an emoji, or 1e999
    except (ValueError, RecursionError):
        raise MalformedError from None
    return value


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def json_call(reader: Reader, call: CallBuilder) -> Step[None]:
    """`{"name": ..., "arguments": {...}}`, with its members in any order."""
    yield from reader.expect("{")
    while True:
        key = yield from _short_string(reader)
        yield from reader.expect(":")
        if key in ("arguments", "parameters"):
            yield from json_arguments(reader, call)
        elif key == "name":
            call.name((yield from _short_string(reader)))
        elif key in ("type", "id"):
            yield from _short_string(reader)
        else:
            raise MalformedError
        if (yield from reader.expect(",", "}")) == "}":
            return


def json_arguments(reader: Reader, call: CallBuilder) -> Step[None]:
    call.write((yield from reader.expect("{")))
    depth = 1
    while True:
        yield from reader.pass_span(_BETWEEN_STRINGS, call.write)
        mark = yield from reader.take('"', "{", "}", "[", "]")
        if mark is None:  # the end, or a tag where a brace was due
            raise MalformedError
        depth += (mark in "{[") - (mark in "}]")
        if not depth:
            if mark != "}":
                raise MalformedError
            return
        call.write(mark)
        if mark == '"':
            yield from _rest_of_string(reader, call.write)


def _short_string(reader: Reader) -> Step[str]:
    parts = [(yield from reader.expect('"'))]
    yield from _rest_of_string(reader, parts.append)
    return str(load_json("".join(parts)))


def _rest_of_string(reader: Reader, sink: Sink) -> Step[None]:
    while True:
        yield from reader.pass_span(_IN_STRING, sink)
        character = yield from reader.character()
        if character == "\\":
            sink(character + (yield from reader.character()))
        elif character == '"':
            sink(character)
            return
        else:  # models often leave a newline unescaped, and its meaning is clear
            sink(json.dumps(character)[1:-1])
