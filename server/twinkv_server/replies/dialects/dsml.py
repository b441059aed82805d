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

from ..lark import Lark
from ..parameter_grammar import ParameterTags, parameters_grammar
from ..schemas import Schema
from ..tags import CallTags
from .base import TaggedDialect

_DSML = "\uff5cDSML\uff5c"
_BEFORE_STRING = '" string="true">'
_BEFORE_JSON = '" string="false">'


class Dsml(TaggedDialect):
    before_opener = "\n\n"

    def __init__(self, space: str, outer_tag: str) -> None:
        """Versions differ in the outer tag's name, and in a space before the name of every tag."""
        prefix = _DSML + space
        self.opener = f"<{prefix}{outer_tag}>"
        self.closer = f"</{prefix}{outer_tag}>"
        self.tags = CallTags(
            group_start=self.opener,
            group_end=self.closer,
            call_start=f'<{prefix}invoke name="',
            after_name='">',
            call_end=f"</{prefix}invoke>",
            parameter_start=f'<{prefix}parameter name="',
            before_value=(_BEFORE_STRING,),
            before_json=_BEFORE_JSON,
            parameter_end=f"</{prefix}parameter>",
        )

    @classmethod
    def detect(cls, rendering: str) -> Self | None:
        match = re.search(rf"<{_DSML}(?P<space> ?)(?P<outer_tag>\w*calls)>", rendering)
        if match:
            return cls(space=match["space"], outer_tag=match["outer_tag"])
        return None

    def grammar(self, lark: Lark, name: str, schema: Schema, strict: bool) -> str:
        tags = ParameterTags(
            before_name=self.tags.parameter_start,
            before_string=_BEFORE_STRING,
            before_json=_BEFORE_JSON,
            after_value=self.tags.parameter_end + "\n",
        )
        head = lark.literal(f'\n{self.tags.call_start}{name}">\n')
        parameters = parameters_grammar(lark, tags, schema, strict)
        blank_line = lark.literal("\n")  # which DeepSeek writes in a call with no parameters
        tail = lark.literal(self.tags.call_end)
        return f"{head} {parameters} ({blank_line})? {tail}"
