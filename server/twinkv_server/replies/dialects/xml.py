"""The XML dialect of Qwen3-Coder, and of Qwen3.5 and later. Only the schema gives a value's type.

<tool_call>
<function=read>
<parameter=path>
a.py
</parameter>
</function>
</tool_call>
"""

import re
from typing import Self

from ..calls import TOOL_NAME, CallBuilder
from ..lark import Lark
from ..parameter_grammar import ParameterTags, parameters_grammar
from ..parameters import PARAMETER_NAME, BareValue, stream_value
from ..reader import Parser, Reader, Sink
from ..schemas import Schema, parameter_types
from .base import PROBE_TOOL, Dialect, read_closing_tag

_PARAMETER_OR_END = ("<parameter=", "</function>")
_PARAMETER_TAGS = ParameterTags(
    before_name="<parameter=",
    before_string=">\n",
    before_json=">\n",
    after_value="\n</parameter>\n",
)


class Xml(Dialect):
    opener = "<tool_call>"
    separator = "\n"
    markers = ("</tool_call>",)

    @classmethod
    def detect(cls, rendering: str) -> Self | None:
        if re.search(rf"<tool_call>\s*<function={PROBE_TOOL}>", rendering):
            return cls()
        return None

    def read_calls(self, reader: Reader, call: CallBuilder) -> Parser[None]:
        yield from reader.expect("<function=")
        name = yield from reader.read_matching(TOOL_NAME)
        schema = call.set_name(name)
        yield from reader.expect(">")
        while (yield from reader.expect(*_PARAMETER_OR_END)) == "<parameter=":
            yield from _read_parameter(reader, call, schema)
        yield from read_closing_tag(reader, "</tool_call>")
        call.finish()

    def grammar(self, lark: Lark, name: str, schema: Schema, strict: bool) -> str:
        head = lark.literal(f"\n<function={name}>\n")
        parameters = parameters_grammar(lark, _PARAMETER_TAGS, schema, strict)
        tail = lark.literal("</function>\n</tool_call>")
        return f"{head} {parameters} {tail}"


def _read_parameter(reader: Reader, call: CallBuilder, schema: Schema) -> Parser[None]:
    name = yield from reader.read_matching(PARAMETER_NAME)
    call.write_key(name)
    yield from reader.expect(">")
    # The newline after the opening tag and the one before the closing tag are not in the value.
    yield from reader.accept("\n")
    value = BareValue(call, parameter_types(name, schema))
    sink = _without_last_newline(value.write)
    yield from stream_value(reader, closer="</parameter>", next_tags=_PARAMETER_OR_END, sink=sink)
    value.close()


def _without_last_newline(sink: Sink) -> Sink:
    """Wrap a sink so that it gets a newline only once more text has followed."""
    holds_newline = False

    def write(text: str) -> None:
        nonlocal holds_newline
        if holds_newline:
            text = "\n" + text
        holds_newline = text.endswith("\n")
        sink(text.removesuffix("\n"))

    return write
