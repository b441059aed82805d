"""How each family of models writes a tool call: one parser and one grammar each."""

import ast
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable

from .calls import NAME, CallBuilder, json_arguments, json_call
from .lark import Lark
from .parameters import Value, read_value
from .reader import MalformedError, Reader, Step
from .schemas import Schema, parameter_types

_KEY = re.compile(r'[^>"\n]*')


class Dialect(ABC):
    opener: str  # where a run of calls begins, anywhere in a reply
    closer = ""  # where it ends, if the calls do not close themselves
    markers: tuple[str, ...] = ()  # other strings that may be special tokens
    separator: str | None = "\n"  # between a reply's calls; None if it can hold only one
    bare = False  # whether a reply that starts with a brace may be a call

    @abstractmethod
    def parse(self, reader: Reader, call: CallBuilder) -> Step[None]:
        """Read what follows an opener, and `finish` each call in it."""

    @abstractmethod
    def grammar(self, lark: Lark, name: str, schema: Schema, strict: bool) -> str:
        """One call, less the opener and the closer. With an empty schema, any arguments will do."""


class _Tagged(Dialect):
    opener = "<tool_call>"
    markers = ("</tool_call>",)

    def _close(self, reader: Reader, call: CallBuilder) -> Step[None]:
        yield from reader.space()
        if not (yield from reader.at_end()):  # a turn that ends here leaves no doubt
            yield from reader.expect("</tool_call>")
        call.finish()


class Hermes(_Tagged):
    def parse(self, reader: Reader, call: CallBuilder) -> Step[None]:
        yield from json_call(reader, call)
        yield from self._close(reader, call)

    def grammar(self, lark: Lark, name: str, schema: Schema, strict: bool) -> str:
        head, tail = f'\n{{"name": "{name}", "arguments": ', "}\n</tool_call>"
        return f"{lark.literal(head)} {lark.arguments(schema, strict)} {lark.literal(tail)}"


class Xml(_Tagged):
    def parse(self, reader: Reader, call: CallBuilder) -> Step[None]:
        yield from reader.expect("<function=")
        schema = call.name((yield from reader.span(NAME)))
        yield from reader.expect(">")
        following = ("<parameter=", "</function>")
        while (yield from reader.expect(*following)) == "<parameter=":
            call.key(key := (yield from reader.span(_KEY)))
            yield from reader.expect(">")
            yield from reader.take("\n")
            value = Value(call, parameter_types(key, schema))
            yield from read_value(
                reader, "</parameter>", following, _less_last_newline(value.write)
            )
            value.close()
        yield from self._close(reader, call)

    def grammar(self, lark: Lark, name: str, schema: Schema, strict: bool) -> str:
        body = lark.parameters(
            schema, strict, lambda key, _: f"<parameter={key}>\n", "\n</parameter>\n"
        )
        head, tail = f"\n<function={name}>\n", "</function>\n</tool_call>"
        return f"{lark.literal(head)} {body} {lark.literal(tail)}"


def _less_last_newline(sink: Callable[[str], None]) -> Callable[[str], None]:
    held = ""

    def write(text: str) -> None:
        nonlocal held
        text = held + text
        held = "\n" if text.endswith("\n") else ""
        sink(text.removesuffix("\n"))

    return write


class Llama(Dialect):
    opener, separator, bare = "<|python_tag|>", None, True

    def parse(self, reader: Reader, call: CallBuilder) -> Step[None]:
        yield from reader.space()
        if (yield from reader.peek("{")):
            yield from json_call(reader, call)
        else:
            yield from self._built_in(reader, call)
        call.finish()

    def _built_in(self, reader: Reader, call: CallBuilder) -> Step[None]:
        """`search.call(query="...")`, which runs to the end of the turn."""
        call.name((yield from reader.span(NAME)).removesuffix(".call"))
        source = ["f"]
        yield from reader.until((), source.append)
        try:
            tree = ast.parse("".join(source).strip(), mode="eval").body
            if not isinstance(tree, ast.Call) or tree.args:
                raise MalformedError
            for keyword in tree.keywords:
                call.key(keyword.arg or "")
                call.write(json.dumps(ast.literal_eval(keyword.value), ensure_ascii=False))
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise MalformedError from None

    def grammar(self, lark: Lark, name: str, schema: Schema, strict: bool) -> str:
        head = f'{{"name": "{name}", "parameters": '
        return f'{lark.literal(head)} {lark.arguments(schema, strict)} "}}"'


class Mistral(Dialect):
    opener, markers, separator = "[TOOL_CALLS]", ("[ARGS]", "[CALL_ID]"), ""

    def __init__(self, as_list: bool = False) -> None:
        self._as_list = as_list  # the older form; both are read

    def parse(self, reader: Reader, call: CallBuilder) -> Step[None]:
        yield from reader.space()
        if (yield from reader.take("[")):
            while True:
                yield from json_call(reader, call)
                mark = yield from reader.expect(",", "]")
                call.finish()
                if mark == "]":
                    return
        call.name((yield from reader.span(NAME)))
        if (yield from reader.take("[CALL_ID]")):
            yield from reader.span(NAME)
        yield from reader.expect("[ARGS]")
        yield from json_arguments(reader, call)
        call.finish()

    def grammar(self, lark: Lark, name: str, schema: Schema, strict: bool) -> str:
        if self._as_list:
            head = f' [{{"name": "{name}", "arguments": '
            return f'{lark.literal(head)} {lark.arguments(schema, strict)} "}}]"'
        return f"{lark.literal(f'{name}[ARGS]')} {lark.arguments(schema, strict)}"


class Dsml(Dialect):
    separator = ""

    def __init__(self, space: str, outer: str) -> None:
        """Versions differ in the outer tag's name, and in a space before every tag's."""
        self._tag = f"{DSML}{space}"
        self.opener, self.closer = f"<{self._tag}{outer}>", f"</{self._tag}{outer}>"

    def parse(self, reader: Reader, call: CallBuilder) -> Step[None]:
        invoke = f'<{self._tag}invoke name="'
        following = (f'<{self._tag}parameter name="', f"</{self._tag}invoke>")
        yield from reader.expect(invoke)
        while True:
            call.name((yield from reader.span(NAME)))
            yield from reader.expect('">')
            while (yield from reader.expect(*following)) == following[0]:
                call.key((yield from reader.span(_KEY)))
                kind = yield from reader.expect('" string="true">', '" string="false">')
                quote = '"' if "true" in kind else ""
                call.write(quote)
                sink = call.write_string if quote else call.write
                yield from read_value(reader, f"</{self._tag}parameter>", following, sink)
                call.write(quote)
            call.finish()
            yield from reader.space()
            if (yield from reader.at_end()) or (
                yield from reader.expect(invoke, self.closer)
            ) != invoke:
                return

    def grammar(self, lark: Lark, name: str, schema: Schema, strict: bool) -> str:
        def opening(key: str, is_string: bool) -> str:
            return f'<{self._tag}parameter name="{key}" string="{str(is_string).lower()}">'

        body = lark.parameters(schema, strict, opening, f"</{self._tag}parameter>\n")
        head, tail = f'\n<{self._tag}invoke name="{name}">\n', f"</{self._tag}invoke>"
        return f"{lark.literal(head)} {body} {lark.literal(tail)}"


DSML = "\uff5cDSML\uff5c"


def dialect_of(rendering: str, name: str) -> Dialect | None:
    """The dialect in which a template has rendered a call to `name`."""
    if outer := re.search(f"<{DSML}( ?)(\\w*calls)>", rendering):
        return Dsml(outer[1], outer[2])
    forms: list[tuple[str, Dialect]] = [
        (rf"<tool_call>\s*<function={name}>", Xml()),
        (rf'<tool_call>\s*{{"name": "{name}", "arguments"', Hermes()),
        (r"\[TOOL_CALLS\]\s*\[", Mistral(as_list=True)),
        (rf"\[TOOL_CALLS\]{name}", Mistral()),
        (rf'{{"name": "{name}", "parameters": {{"probe"', Llama()),
    ]
    return next((dialect for form, dialect in forms if re.search(form, rendering)), None)
