"""What a dialect provides: a way to recognise it, a reader and a grammar."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, Self

from ..calls import CallBuilder
from ..json_calls import another_call_follows, read_json_call, read_json_list
from ..lark import Lark
from ..reader import MalformedError, Parser, Reader
from ..schemas import Schema
from ..tagged_calls import read_tagged_calls
from ..tags import CallTags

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
    # The layout that its models write before the opener, even if no text precedes it.
    before_opener = ""
    # What stands between the opener and a group's first call.
    after_opener = ""
    # The layout between a group's last call and `closer`.
    before_closer = "\n"
    # The control strings with which a model ends its turn, which its files may not list.
    end_tokens: tuple[str, ...] = ()
    # Whether its templates write a result only after the call that it answers.
    results_need_calls = False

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

    @property
    def last_tag(self) -> str:
        """The tag that balances `opener`, if there is one."""
        return self.closer

    def bare_starts(self, tools: Collection[str]) -> tuple[str, ...]:
        """How a line starts if it is a call that lacks its opener. `read_calls` reads that too."""
        return ()

    def fit_history(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A template's messages, with their calls as this dialect's templates take them."""
        return messages

    def fit_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        """A tool's definition, less whatever this dialect's templates would refuse in it."""
        return tool

    def describe_tools(self, tools: list[dict[str, Any]]) -> str:
        """System text for templates that write this dialect's calls but list no tools."""
        return ""


class TaggedDialect(Dialect):
    """A dialect that writes each parameter as bare text between tags."""

    tags: CallTags

    @property
    def last_tag(self) -> str:
        return self.tags.group_end or self.tags.call_end

    def read_calls(self, reader: Reader, call: CallBuilder) -> Parser[None]:
        return read_tagged_calls(reader, call, self.tags)

    def bare_starts(self, tools: Collection[str]) -> tuple[str, ...]:
        if self.tags.group_start:
            return (self.tags.call_start,)
        return ()


def read_closing_tag(reader: Reader, call: CallBuilder, tag: str, *next_tags: str) -> Parser[None]:
    """Read a call's last tag. The call is clear without it if the turn ends, or another begins."""
    yield from reader.read_space()
    if (yield from reader.accept(tag)):
        return
    if not (yield from reader.at_end()) and not (yield from reader.peek(*next_tags)):
        raise MalformedError
    call.note_missing_closer(tag)


def read_json_between_tags(
    reader: Reader, call: CallBuilder, opener: str, closer: str
) -> Parser[None]:
    """Read and finish a JSON call after its opener. Some models put several there, or a list."""
    # With no opener, only the closing tag tells a call from an answer in JSON.
    needs_closer = call.lacks_opener
    yield from reader.read_space()
    if (yield from reader.peek("[")):
        yield from read_json_list(reader, call, slip="it was written in a list")
    else:
        yield from read_json_call(reader, call, closer)
        yield from reader.read_space()
        while not needs_closer and (yield from another_call_follows(reader)):
            call.warn("it shared its tags with another call")
            call.finish()
            call.warn("it shared its tags with another call")
            yield from reader.accept(",")
            yield from read_json_call(reader, call, closer)
            yield from reader.read_space()
        if (yield from reader.accept("}")):
            call.warn("it had a brace too many")
    if needs_closer:
        yield from reader.expect(closer)
    else:
        yield from read_closing_tag(reader, call, closer, opener)
    call.finish()
