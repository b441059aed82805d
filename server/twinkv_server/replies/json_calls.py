"""Reads the calls and the arguments that a dialect writes as JSON."""

import json
import re

from .calls import CallBuilder, load_json
from .reader import MalformedError, Parser, Reader, Sink

_INSIDE_STRING = re.compile(r'[^"\\\x00-\x1f]*')
# This stops at "<" too, so that a call with a missing brace fails at its closing tag.
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<]*')


def read_json_call(reader: Reader, call: CallBuilder) -> Parser[None]:
    """Read `{"name": ..., "arguments": {...}}`, with its members in any order."""
    yield from reader.expect("{")
    while True:
        key = yield from _read_string(reader)
        yield from reader.expect(":")
        if key in ("arguments", "parameters"):
            yield from read_json_arguments(reader, call)
        elif key == "name":
            name = yield from _read_string(reader)
            call.set_name(name)
        elif key in ("type", "id"):
            yield from _read_string(reader)
        else:
            raise MalformedError
        delimiter = yield from reader.expect(",", "}")
        if delimiter == "}":
            return


def read_json_arguments(reader: Reader, call: CallBuilder) -> Parser[None]:
    """Copy a JSON object to the call, except for its closing brace.

    This only finds where the object ends. `CallBuilder.finish` checks that it is valid.
    """
    yield from reader.expect("{")
    call.write("{")
    depth = 1
    while True:
        yield from reader.stream_matching(_BETWEEN_STRINGS, call.write)
        delimiter = yield from reader.accept('"', "{", "}", "[", "]")
        if delimiter is None:
            raise MalformedError
        if delimiter in ("{", "["):
            depth += 1
        elif delimiter in ("}", "]"):
            depth -= 1
        if depth == 0:
            break
        call.write(delimiter)
        if delimiter == '"':
            yield from _stream_rest_of_string(reader, call.write)
    if delimiter != "}":
        raise MalformedError


def _read_string(reader: Reader) -> Parser[str]:
    yield from reader.expect('"')
    parts = ['"']
    yield from _stream_rest_of_string(reader, parts.append)
    return str(load_json("".join(parts)))


def _stream_rest_of_string(reader: Reader, sink: Sink) -> Parser[None]:
    """Pass on the JSON text of an open string, up to and including its closing quote."""
    while True:
        yield from reader.stream_matching(_INSIDE_STRING, sink)
        character = yield from reader.read_character()
        if character == '"':
            sink(character)
            return
        if character == "\\":
            escaped = yield from reader.read_character()
            sink(character + escaped)
        else:
            # Models often leave a newline or a tab unescaped, and its meaning is clear.
            sink(json.dumps(character).strip('"'))
