"""The dialect of DeepSeek V3.2 and later. One pair of tags holds all of a reply's calls.

    <|DSML|function_calls>
    <|DSML|invoke name="read">
    <|DSML|parameter name="path" string="true">a.py</|DSML|parameter>
    </|DSML|invoke>
    </|DSML|function_calls>

The real bars are full-width ones.
"""

import re
from typing import Self

from ..calls import TOOL_NAME, CallBuilder
from ..lark import Lark
from ..parameter_grammar import ParameterTags, parameters_grammar
from ..parameters import PARAMETER_NAME, stream_value
from ..reader import Parser, Reader
from ..schemas import Schema
from .base import Dialect

_DSML = "\uff5cDSML\uff5c"
_BEFORE_STRING = '" string="true">'
_BEFORE_JSON = '" string="false">'


class Dsml(Dialect):
    def __init__(self, space: str, outer_tag: str) -> None:
        """Versions differ in the outer tag's name, and in a space before the name of every tag."""
        prefix = _DSML + space
        self.opener = f"<{prefix}{outer_tag}>"
        self.closer = f"</{prefix}{outer_tag}>"
        self._call_start = f'<{prefix}invoke name="'
        self._call_end = f"</{prefix}invoke>"
        self._parameter_start = f'<{prefix}parameter name="'
        self._parameter_end = f"</{prefix}parameter>"
        self._parameter_or_end = (self._parameter_start, self._call_end)

    @classmethod
    def detect(cls, rendering: str) -> Self | None:
        match = re.search(rf"<{_DSML}(?P<space> ?)(?P<outer_tag>\w*calls)>", rendering)
        if match:
            return cls(space=match["space"], outer_tag=match["outer_tag"])
        return None

    def read_calls(self, reader: Reader, call: CallBuilder) -> Parser[None]:
        tag = yield from reader.expect(self._call_start)
        while tag == self._call_start:
            yield from self._read_call(reader, call)
            yield from reader.read_space()
            if (yield from reader.at_end()):
                return
            tag = yield from reader.expect(self._call_start, self.closer)

    def grammar(self, lark: Lark, name: str, schema: Schema, strict: bool) -> str:
        tags = ParameterTags(
            before_name=self._parameter_start,
            before_string=_BEFORE_STRING,
            before_json=_BEFORE_JSON,
            after_value=self._parameter_end + "\n",
        )
        head = lark.literal(f'\n{self._call_start}{name}">\n')
        parameters = parameters_grammar(lark, tags, schema, strict)
        tail = lark.literal(self._call_end)
        return f"{head} {parameters} {tail}"

    def _read_call(self, reader: Reader, call: CallBuilder) -> Parser[None]:
        name = yield from reader.read_matching(TOOL_NAME)
        call.set_name(name)
        yield from reader.expect('">')
        while (yield from reader.expect(*self._parameter_or_end)) == self._parameter_start:
            yield from self._read_parameter(reader, call)
        call.finish()

    def _read_parameter(self, reader: Reader, call: CallBuilder) -> Parser[None]:
        name = yield from reader.read_matching(PARAMETER_NAME)
        call.write_key(name)
        before_value = yield from reader.expect(_BEFORE_STRING, _BEFORE_JSON)
        closer = self._parameter_end
        if before_value == _BEFORE_STRING:
            call.write('"')
            yield from stream_value(reader, closer, self._parameter_or_end, call.write_escaped)
            call.write('"')
        else:
            yield from stream_value(reader, closer, self._parameter_or_end, call.write)
