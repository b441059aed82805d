"""What a dialect provides: a way to recognise it, a reader and a grammar."""

from abc import ABC, abstractmethod
from typing import Self

from ..calls import CallBuilder
from ..lark import Lark
from ..reader import Parser, Reader
from ..schemas import Schema

# To show its dialect, a template is given a call to this tool, with this one parameter.
PROBE_TOOL = "probe_tool"
PROBE_PARAMETER = "probe"


class Dialect(ABC):
    """How one family of models writes tool calls.

    A dialect keeps no state of any reply, so all requests share it: the thread pool writes its
    grammar, and the event loop reads its calls.
    """

    # The text that begins a call or a group of calls, anywhere in a reply.
    opener: str
    # The text that ends a group of calls. It is empty if each call has an opener of its own.
    closer = ""
    # The text between one call and the next one's opener.
    separator = ""
    # Any other strings that `read_calls` looks for and that may be special tokens.
    markers: tuple[str, ...] = ()
    allows_parallel_calls = True
    # Whether a reply that starts with a brace may be a call, with no opener.
    opener_is_optional = False

    @classmethod
    @abstractmethod
    def detect(cls, rendering: str) -> Self | None:
        """This dialect, if a template has rendered the call to `PROBE_TOOL` in it."""

    @abstractmethod
    def read_calls(self, reader: Reader, call: CallBuilder) -> Parser[None]:
        """Read what follows an opener and `finish` each call in it, or raise `MalformedError`."""

    @abstractmethod
    def grammar(self, lark: Lark, name: str, schema: Schema, strict: bool) -> str:
        """One call to a tool, without opener or closer. An empty schema allows any arguments."""


def read_closing_tag(reader: Reader, tag: str) -> Parser[None]:
    """Read a call's last tag. The turn may end in its place, since the call is clear without it."""
    yield from reader.read_space()
    if not (yield from reader.at_end()):
        yield from reader.expect(tag)
