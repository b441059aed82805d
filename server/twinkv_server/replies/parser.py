"""Turns a reply's text into events.

`ReplyParser` separates the reasoning from the answer, and passes the answer to `_AnswerParser`,
which separates the calls from the text.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..events import CallBroken, CallEnd, Delta, Reasoning, Text
from .calls import CallBuilder
from .dialects import Dialect
from .reader import MalformedError, Parser, Reader, Sink
from .schemas import Schema


@dataclass(frozen=True)
class Syntax:
    """What to look for in one reply. The default reads plain text."""

    thinking: tuple[str, str] | None = None  # The markers that open and close a thought.
    in_thought: bool = False  # The prompt has already opened the thought.
    dialect: Dialect | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # Each tool's parameters, by name.
    id_prefix: str = "call_"

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that the parser must see, even where they are special tokens."""
        markers: list[str] = []
        if self.thinking:
            markers += self.thinking
        if self.dialect:
            markers += [self.dialect.opener, *self.dialect.markers]
        return tuple(markers)


class ReplyParser:
    """Parses one reply as its text arrives. The event loop feeds it once for each token."""

    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._events: list[Delta] = []
        self._reader = Reader()
        self._reasoning = _TrailingSpaceBuffer(self._emit_reasoning)
        self._answer = _AnswerParser(syntax, self._events.append)
        self._truncated = False
        self._parser = self._read_reply()

    @property
    def malformed(self) -> bool:
        """Whether something that began as a call has become text."""
        return self._answer.malformed

    def feed(self, text: str) -> list[Delta]:
        """Return the events that this text settles."""
        self._reader.feed(text)
        next(self._parser, None)
        events = self._events.copy()
        self._events.clear()
        return events

    def end(self, truncated: bool = False) -> list[Delta]:
        """Return the last events. `truncated` says that a limit ended the reply."""
        self._truncated = truncated
        self._reader.end()
        return self.feed("")

    def _read_reply(self) -> Parser[None]:
        reader = self._reader
        if self._syntax.thinking:
            opener, closer = self._syntax.thinking
            space = yield from reader.read_space()
            opened = yield from reader.accept(opener)
            if opened or self._syntax.in_thought:
                yield from self._read_thought(closer)
                yield from reader.read_space()
            else:
                self._answer.feed(space)
        yield from reader.stream_rest(self._answer.feed)
        self._answer.end(self._truncated)

    def _read_thought(self, closer: str) -> Parser[None]:
        reader = self._reader
        stops: tuple[str, ...] = (closer,)
        if self._syntax.dialect:
            stops = (closer, self._syntax.dialect.opener)
        yield from reader.read_space()
        while True:
            stop = yield from reader.stream_until(stops, self._reasoning.write)
            if stop is None or stop == closer:
                return
            space = yield from reader.read_space()
            if (yield from self._may_be_call(closer)):
                yield from self._read_thought_from_call(stop + space, closer)
                return
            self._reasoning.write(stop + space)

    def _may_be_call(self, closer: str) -> Parser[bool]:
        """After an opener in a thought: whether a call may follow, or this was only a mention."""
        if (yield from self._reader.peek(closer)):
            return False
        start = yield from self._reader.peek("{", "<", "[", *self._syntax.tools)
        return bool(start)

    def _read_thought_from_call(self, opener: str, closer: str) -> Parser[None]:
        """Hold the rest of a thought, since only its end shows whether the call is an example.

        The call counts if the model ends its turn with it, having never closed the thought.
        """
        parts = [opener]
        closed = yield from self._reader.stream_until((closer,), parts.append)
        reasoning = "".join(parts)
        calls: list[Delta] = []
        if not closed and not self._truncated:
            reasoning, calls = _split_off_final_calls(reasoning, self._syntax)
        self._reasoning.write(reasoning)
        self._events.extend(calls)

    def _emit_reasoning(self, text: str) -> None:
        self._events.append(Reasoning(text))


def _split_off_final_calls(text: str, syntax: Syntax) -> tuple[str, list[Delta]]:
    """The text before any valid calls that end it, and the events of those calls."""
    events: list[Delta] = []
    parser = _AnswerParser(syntax, events.append)
    parser.feed(text)
    parser.end(truncated=False)

    before: list[str] = []
    calls: list[Delta] = []
    for event in events:
        if isinstance(event, Text):
            before.append(event.text)
            calls.clear()
        else:
            calls.append(event)
    if not calls or any(isinstance(event, CallBroken) for event in calls):
        return text, []
    return "".join(before), calls


class _AnswerParser:
    """Parses what follows the reasoning into text and calls. A malformed call becomes text."""

    def __init__(self, syntax: Syntax, emit: Callable[[Delta], None]) -> None:
        self.malformed = False
        self._emit = emit
        self._reader = Reader()
        self._text = _TrailingSpaceBuffer(self._emit_text)
        self._call = CallBuilder(syntax.tools, syntax.id_prefix, self._emit_call_event)
        self._truncated = False
        self._parser: Parser[None] | None = None
        if syntax.dialect:
            self._parser = self._read_answer(syntax.dialect)

    def feed(self, text: str) -> None:
        if self._parser:
            self._reader.feed(text)
            next(self._parser, None)
        elif text:
            self._emit(Text(text))

    def end(self, truncated: bool) -> None:
        self._truncated = truncated
        self._reader.end()
        self.feed("")

    def _read_answer(self, dialect: Dialect) -> Parser[None]:
        reader = self._reader
        if dialect.opener_is_optional:
            space = yield from reader.read_space()
            self._text.write(space)
            if (yield from reader.peek("{")):
                yield from self._read_calls(dialect, opener="")
        while (yield from reader.stream_until((dialect.opener,), self._text.write)):
            yield from self._read_calls(dialect, opener=dialect.opener)
        self._text.flush()

    def _read_calls(self, dialect: Dialect, opener: str) -> Parser[None]:
        self._reader.mark(already_read=opener)
        try:
            yield from dialect.read_calls(self._reader, self._call)
        except MalformedError:
            self._give_up_call(had_opener=bool(opener))
        else:
            yield from self._reader.read_space()

    def _give_up_call(self, had_opener: bool) -> None:
        if self._truncated and self._call.is_streaming:
            return  # The client keeps the part that it has, and learns that a limit ended it.
        # JSON with no opener may be an ordinary answer, and a truncated call is no mistake.
        if had_opener and not self._truncated:
            self.malformed = True
        self._call.abandon()
        self._text.write(self._reader.text_since_mark())

    def _emit_text(self, text: str) -> None:
        self._emit(Text(text))

    def _emit_call_event(self, event: Delta) -> None:
        if isinstance(event, CallEnd):
            # A finished call stays a call, even if the next one after the same opener is malformed.
            self._reader.mark()
            self._text.discard()
        self._emit(event)


class _TrailingSpaceBuffer:
    """Holds back whitespace until more text follows, because before a marker it is only layout."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._space: list[str] = []

    def write(self, text: str) -> None:
        body = text.rstrip()
        if body:
            self._sink("".join(self._space) + body)
            self._space.clear()
        if len(body) < len(text):
            self._space.append(text[len(body) :])

    def flush(self) -> None:
        if self._space:
            self._sink("".join(self._space))
            self._space.clear()

    def discard(self) -> None:
        self._space.clear()
