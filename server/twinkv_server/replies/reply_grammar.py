"""Writes the grammar of one reply: any reasoning, then a response format or tool calls."""

import llguidance

from twinkv_common.errors import RequestError

from ..events import Format, GenerationRequest
from ..tokenizing.tokenizer import Tokenizer
from . import channels
from .dialects import Dialect
from .lark import ANY_TEXT, Lark, error_summary
from .schemas import Schema, most_optional_properties, rebased
from .syntax import Syntax

_SPACE_AFTER_THOUGHT = r"/[ \n]{1,2}/?"
_TEXT_WITHOUT_LEADING_BRACE = r"/\s*[^{\s](?s:.*)/"
# In one object. The time to build a grammar grows with the square of their number.
_MAX_OPTIONAL_PROPERTIES = 2_000


class ReplyGrammar:
    """Writes one request's grammar, on the thread pool."""

    def __init__(self, tokenizer: Tokenizer, request: GenerationRequest, syntax: Syntax) -> None:
        self._tokenizer = tokenizer
        self._format = request.format
        self._policy = request.calls
        self._syntax = syntax
        self._lark = Lark(tokenizer)

    def source(self, may_think: bool) -> str:
        """Raises `RequestError` for a schema that cannot be followed."""
        if self._format:
            self._check_format(self._format)
        if self._syntax.channels:
            return self._lark.source(self._in_channels())
        answer = self._lark.either(self._answers())
        return self._lark.source(self._after_thought(answer, may_think))

    def _in_channels(self) -> str:
        """The model always may think, since nothing in its prompt turns that off."""
        lark = self._lark
        endings = []
        if not self._policy.required:
            answer = ANY_TEXT
            if self._format:
                answer = lark.json(self._format.schema, self._format.strict)
            endings.append(f"{channels.final_header_grammar(lark)} {answer}")
        dialect = self._syntax.dialect
        if dialect:
            call = f"{lark.literal(dialect.opener)} {self._calls(dialect)}"
            if not self._format:  # A preamble is content, which a format leaves no room for.
                call = f"{channels.preamble_grammar(lark)} {call}"
            endings.append(call)
        return f"{channels.thoughts_grammar(lark)} {lark.either(endings)}"

    def _after_thought(self, answer: str, may_think: bool) -> str:
        syntax = self._syntax
        if not syntax.thinking or not (syntax.in_thought or may_think):
            return answer
        opener, closer = syntax.thinking
        thought = f"{self._lark.text_until(closer)} {_SPACE_AFTER_THOUGHT}"
        if syntax.in_thought:
            return f"{thought} {answer}"
        # GLM 4.6 writes a newline before its thought.
        return f'("\\n"? {self._lark.literal(opener)} {thought})? {answer}'

    def _answers(self) -> list[str]:
        """The alternatives for what follows the reasoning."""
        dialect = self._syntax.dialect
        answers = []
        if self._format and not self._policy.required:
            if dialect and dialect.opener_is_optional:
                return [self._format_or_json_call(self._format)]
            answers.append(self._lark.json(self._format.schema, self._format.strict))
        if dialect:
            answers += self._answers_with_tools(dialect)
        return answers

    def _format_or_json_call(self, response_format: Format) -> str:
        """Both begin with a brace, so they have to be alternatives within one JSON schema."""
        call = {
            "type": "object",
            "properties": {
                "name": {"enum": list(self._syntax.tools)},
                "parameters": {"type": "object"},
            },
            "required": ["name", "parameters"],
            "additionalProperties": False,
        }
        schema = {
            "anyOf": [{"$ref": "#/$defs/form"}, call],
            "$defs": {"form": rebased(response_format.schema, "form")},
        }
        return self._lark.json(schema, response_format.strict)

    def _answers_with_tools(self, dialect: Dialect) -> list[str]:
        calls = self._calls(dialect)
        allows_text = not self._policy.required and not self._format
        if dialect.opener_is_optional:
            if allows_text:
                return [calls, _TEXT_WITHOUT_LEADING_BRACE]
            return [calls]
        if allows_text:
            return [f"{self._lark.text_until(dialect.opener)} {calls}", ANY_TEXT]
        opener = self._lark.literal(dialect.opener)
        if dialect.before_opener:
            opener = f"({self._lark.literal(dialect.before_opener)})? {opener}"
        return [f"{opener} {calls}"]

    def _calls(self, dialect: Dialect) -> str:
        """Everything that follows the first opener."""
        lark = self._lark
        call = lark.either([self._call(dialect, name) for name in self._syntax.tools])
        calls = f"{lark.literal(dialect.after_opener)} {call}"
        if self._policy.parallel and dialect.allows_parallel_calls:
            between = dialect.separator
            if not dialect.closer:  # Each call then has an opener of its own.
                between += dialect.opener
            calls += f" ({lark.literal(between)} {call})*"
        if dialect.closer:
            calls += " " + lark.literal(dialect.before_closer + dialect.closer)
        return calls

    def _call(self, dialect: Dialect, name: str) -> str:
        strict = name in self._policy.strict
        schema = self._enforced_schema(name, strict)
        return dialect.grammar(self._lark, name=name, schema=schema, strict=strict)

    def _enforced_schema(self, name: str, strict: bool) -> Schema:
        """A strict tool follows its schema, a forced one does where it can, and others are free."""
        if not strict and not self._policy.required:
            return {}
        schema = self._syntax.tools[name]
        error = self._schema_error(schema, strict)
        if not error:
            return schema
        if strict:
            raise RequestError(f"tools: the schema of {name} cannot be followed: {error}", "tools")
        return {}

    def _check_format(self, response_format: Format) -> None:
        error = self._schema_error(response_format.schema, response_format.strict)
        if error:
            field = response_format.field
            raise RequestError(f"{field}: the schema cannot be followed: {error}", field)

    def _schema_error(self, schema: Schema, strict: bool) -> str | None:
        """Why this schema cannot be followed on its own, if it cannot."""
        if most_optional_properties(schema) > _MAX_OPTIONAL_PROPERTIES:
            return f"an object has more than {_MAX_OPTIONAL_PROPERTIES:,} optional properties"
        lark = Lark(self._tokenizer)
        source = lark.source(lark.json(schema, strict))
        failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(source)
        if not failed:
            return None
        return error_summary(messages[0])
