"""A reply's text to events: first the reasoning is parted from the answer, then calls from text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..events import CallArguments, CallEnd, CallStart, Delta, Reasoning, Text
from .calls import CallBuilder
from .dialects import Dialect
from .reader import MalformedError, Reader, Sink, Step
from .schemas import Schema


@dataclass(frozen=True)
class Syntax:
    """What to look for in one reply. The default reads plain text."""

    thinking: tuple[str, str] | None = None  # the markers around reasoning
    in_thought: bool = False  # the prompt has opened it already
    dialect: Dialect | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # parameters by name
    id_prefix: str = "call_"

    @property
    def markers(self) -> tuple[str, ...]:
        calls = (self.dialect.opener, *self.dialect.markers) if self.dialect else ()
        return (*(self.thinking or ()), *calls)


class ReplyParser:
    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._events: list[Delta] = []
        self._reader = Reader()
        self._answer = _AnswerParser(syntax, self._events.append)
        self._steps = self._reply()
        self._cut = False

    @property
    def malformed(self) -> bool:
        """Whether something that began as a call has become text."""
        return self._answer.malformed

    def feed(self, text: str) -> list[Delta]:
        self._reader.feed(text)
        next(self._steps, None)
        events = self._events.copy()
        self._events.clear()
        return events

    def end(self, cut: bool = False) -> list[Delta]:
        """`cut` says that a limit ended the reply, and not the model."""
        self._reader.ended, self._cut = True, cut
        return self.feed("")

    def _reply(self) -> Step[None]:
        reader, thinking = self._reader, self._syntax.thinking
        if thinking:
            space = yield from reader.space()
            if (yield from reader.take(thinking[0])) or self._syntax.in_thought:
                yield from self._thought(thinking[1])
                yield from reader.space()
            else:
                self._answer.feed(space)
        yield from reader.until((), self._answer.feed)
        self._answer.end(self._cut)

    def _thought(self, closer: str) -> Step[None]:
        reader, dialect = self._reader, self._syntax.dialect
        write = _Trimmed(lambda text: self._events.append(Reasoning(text))).write
        yield from reader.space()
        while True:
            stop = yield from reader.until(
                (closer, dialect.opener) if dialect else (closer,), write
            )
            if stop is None or stop == closer:
                return
            held = [stop, (yield from reader.space())]
            if not (yield from reader.peek(closer)) and (
                yield from reader.peek(*"{<[", *self._syntax.tools)
            ):
                break
            write("".join(held))
        # Only the end shows whether this is an example, or a call in a thought that never closes.
        unclosed = not (yield from reader.until((closer,), held.append))
        events: list[Delta] = []
        if unclosed and not self._cut:
            trial = _AnswerParser(self._syntax, events.append)
            trial.feed("".join(held))
            trial.end()
        last_text = max(
            (n for n, event in enumerate(events) if isinstance(event, Text)), default=-1
        )
        calls = events[last_text + 1 :]
        if not calls or not all(isinstance(e, CallStart | CallArguments | CallEnd) for e in calls):
            write("".join(held))
            return
        write("".join(event.text for event in events[: last_text + 1] if isinstance(event, Text)))
        self._events += calls


class _AnswerParser:
    def __init__(self, syntax: Syntax, emit: Callable[[Delta], None]) -> None:
        self._dialect, self._emit = syntax.dialect, emit
        self._reader = Reader()
        self._text = _Trimmed(lambda text: emit(Text(text)))
        self._call = CallBuilder(syntax.tools, syntax.id_prefix, self._emit_call)
        self._steps = self._answer()
        self.malformed = self._cut = False

    def feed(self, text: str) -> None:
        if self._dialect:
            self._reader.feed(text)
            next(self._steps, None)
        elif text:
            self._emit(Text(text))

    def end(self, cut: bool = False) -> None:
        self._reader.ended, self._cut = True, cut
        self.feed("")

    def _answer(self) -> Step[None]:
        reader, dialect = self._reader, self._dialect
        assert dialect
        if dialect.bare:
            self._text.write((yield from reader.space()))
            if (yield from reader.peek("{")):
                yield from self._calls(dialect, "")
        while (yield from reader.until((dialect.opener,), self._text.write)):
            yield from self._calls(dialect, dialect.opener)
        self._text.flush()

    def _calls(self, dialect: Dialect, opener: str) -> Step[None]:
        self._reader.consumed[:] = [opener]
        try:
            yield from dialect.parse(self._reader, self._call)
        except MalformedError:
            if self._cut and self._call.is_out:
                return
            self.malformed |= bool(opener) and not self._cut
            self._call.abandon()
            self._text.write("".join(self._reader.consumed))
        else:
            yield from self._reader.space()

    def _emit_call(self, event: Delta) -> None:
        if isinstance(event, CallEnd):
            self._reader.consumed.clear()
            self._text.discard()
        self._emit(event)


class _Trimmed:
    """Holds back trailing whitespace, which before a marker is only framing."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._space: list[str] = []

    def write(self, text: str) -> None:
        if body := text.rstrip():
            self._sink("".join(self._space) + body)
            self.discard()
        self._space.append(text[len(body) :])

    def flush(self) -> None:
        if space := "".join(self._space):
            self._sink(space)

    def discard(self) -> None:
        self._space.clear()
