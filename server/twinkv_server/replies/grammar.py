"""Structured output: the grammar of one reply, and the token masks that llguidance makes of it."""

from collections.abc import Iterable, Sequence, Set
from functools import cached_property

import llguidance

from twinkv_common.errors import RequestError

from ..events import GenerationRequest
from ..tokenizing.tokenizer import Tokenizer
from .lark import ANYTHING, Lark
from .parser import Syntax
from .schemas import Schema, rebased

_GAP = "/[ \\n]{1,2}/?"


class ConstraintError(Exception):
    """A reply can no longer be kept to its grammar."""


class Constraint:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self.mask = matcher.compute_bitmask()

    def masks(self, draft: Sequence[int]) -> list[bytes]:
        """For the next token, then after each drafted one for as long as the grammar allows it."""
        masks, allowed = [self.mask], self._matcher.validate_tokens(list(draft)) if draft else 0
        for token in draft[:allowed]:
            self._matcher.consume_token(token)
            masks.append(self._matcher.compute_bitmask())
        if allowed:
            self._matcher.rollback(allowed)
        return masks

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise ConstraintError(
                f"the reply left its grammar: {_cause(self._matcher.get_error())}"
            )


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab: int, stop_tokens: Set[int]) -> None:
        self._tokenizer, self._vocab, self._stop_tokens = tokenizer, vocab, stop_tokens

    def constraint(
        self, ask: GenerationRequest, syntax: Syntax, may_think: bool
    ) -> Constraint | None:
        """None if the reply is free. Raises `RequestError` for a schema that cannot be followed."""
        form, policy = ask.format, ask.calls
        if not (form or policy.required or policy.strict & syntax.tools.keys()):
            return None
        lark = Lark(self._tokenizer)
        if form and (fault := self._fault(form.schema, form.strict)):
            raise RequestError(f"{form.field}: the schema cannot be followed: {fault}", form.field)
        options = [lark.json(form.schema, form.strict)] if form and not policy.required else []
        if form and options and syntax.dialect and syntax.dialect.bare:
            # Both begin with a brace, and only one JSON grammar can keep both open.
            members = {"name": {"enum": list(syntax.tools)}, "parameters": {"type": "object"}}
            call = {
                "type": "object",
                "properties": members,
                "required": list(members),
                "additionalProperties": False,
            }
            either = {
                "anyOf": [{"$ref": "#/$defs/form"}, call],
                "$defs": {"form": rebased(form.schema, "form")},
            }
            options = [lark.json(either, form.strict)]
        elif syntax.dialect:
            options += self._calls(lark, ask, syntax)
        start = lark.either(options)
        if syntax.thinking and (syntax.in_thought or may_think):
            thought = f"{lark.text_until(syntax.thinking[1])} {_GAP}"
            start = (
                f"{thought} {start}"
                if syntax.in_thought
                else f"({lark.literal(syntax.thinking[0])} {thought})? {start}"
            )
        matcher = llguidance.LLMatcher(self._tokens, lark.source(start), log_level=0)
        constraint = Constraint(matcher)
        if matcher.is_error():
            field = form.field if form and not syntax.dialect else "tools"
            raise RequestError(
                f"{field}: the schema cannot be followed: {_cause(matcher.get_error())}", field
            )
        return constraint

    def _calls(self, lark: Lark, ask: GenerationRequest, syntax: Syntax) -> Iterable[str]:
        dialect, choice = syntax.dialect, ask.calls
        assert dialect
        options = []
        for name, schema in syntax.tools.items():
            strict = name in choice.strict
            fault = self._fault(schema, strict) if strict or choice.required else ""
            if fault and strict:
                raise RequestError(
                    f"tools: the schema of {name} cannot be followed: {fault}", "tools"
                )
            schema = schema if (strict or choice.required) and not fault else {}
            options.append(dialect.grammar(lark, name, schema, strict))
        calls = call = lark.either(options)
        if choice.parallel and dialect.separator is not None:
            again = "" if dialect.closer else lark.literal(dialect.separator + dialect.opener)
            calls += f" ({again} {call})*"
        if dialect.closer:
            calls += " " + lark.literal("\n" + dialect.closer)
        if choice.required or ask.format:
            return [calls if dialect.bare else f"{lark.literal(dialect.opener)} {calls}"]
        if dialect.bare:
            return [calls, r"/\s*[^{\s](?s:.*)/"]
        return [f"{lark.text_until(dialect.opener)} {calls}", ANYTHING]

    def _fault(self, schema: Schema, strict: bool) -> str:
        lark = Lark(self._tokenizer)
        source = lark.source(lark.json(schema, strict))
        failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(source)
        return _cause(messages[0]) if failed else ""

    @cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        source = _TokenSource(self._tokenizer, self._vocab, self._stop_tokens)
        return llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(source), eos_token=sorted(self._stop_tokens)
        )


class _TokenSource:
    """Our tokenizer in the form that llguidance takes, whichever file it came from."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab: int, stop_tokens: Set[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(stop_tokens)
        self.tokens = [tokenizer.piece(token) or b"<unused>" for token in range(vocab)]
        unused = (token for token in range(vocab) if not tokenizer.piece(token))
        self.special_token_ids = sorted(
            {*tokenizer.vocabulary.controls.values(), *stop_tokens, *unused}
        )

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode_fragment(text)


def _cause(error: str) -> str:
    return " ".join(error.split("\n")[0].split())[:300]
