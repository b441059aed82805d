"""Structured output: the token masks with which llguidance keeps a reply to its grammar."""

from collections.abc import Sequence, Set
from functools import cached_property

import llguidance

from twinkv_common.errors import RequestError

from ..events import GenerationRequest
from ..tokenizing.tokenizer import Tokenizer
from .lark import error_summary
from .parser import Syntax
from .reply_grammar import ReplyGrammar


class ConstraintError(Exception):
    """A reply cannot be kept to its grammar any further."""


class Constraint:
    """One reply's position in its grammar. A mask has a bit set for each token that may come next.

    The thread pool uses it, one call at a time: it has no lock, and `masks` moves the position
    before it restores it.
    """

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self.mask = matcher.compute_bitmask()

    def masks(self, draft: Sequence[int]) -> list[bytes]:
        """The next token's mask, then one after each draft token for as long as those are valid."""
        masks = [self.mask]
        if not draft:
            return masks
        valid = self._matcher.validate_tokens(list(draft))
        for token in draft[:valid]:
            self._matcher.consume_token(token)
            masks.append(self._matcher.compute_bitmask())
        if valid:
            self._matcher.rollback(valid)
        return masks

    def advance(self, token: int) -> None:
        """Move past a sampled token, or raise `ConstraintError`."""
        self._matcher.consume_token(token)
        self.mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            cause = error_summary(self._matcher.get_error())
            raise ConstraintError(f"the reply left its grammar: {cause}")


class Grammars:
    """Makes the constraints of one model's requests. The threads of the pool share it."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, stop_tokens: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab
        self._stop_tokens = stop_tokens

    def constraint(
        self, request: GenerationRequest, syntax: Syntax, may_think: bool
    ) -> Constraint | None:
        """None if the reply is free. Raises `RequestError` for a schema that cannot be followed."""
        has_strict_tool = not request.calls.strict.isdisjoint(syntax.tools)
        if not (request.format or request.calls.required or has_strict_tool):
            return None
        source = ReplyGrammar(self._tokenizer, request, syntax).source(may_think)
        matcher = llguidance.LLMatcher(self._llguidance_tokenizer, source, log_level=0)
        # Some errors show only when the first mask is computed, so the check comes after this.
        constraint = Constraint(matcher)
        if matcher.is_error():
            field = "tools"
            if request.format and not syntax.dialect:
                field = request.format.field
            cause = error_summary(matcher.get_error())
            raise RequestError(f"{field}: the schema cannot be followed: {cause}", field)
        return constraint

    @cached_property
    def _llguidance_tokenizer(self) -> llguidance.LLTokenizer:
        """This indexes the whole vocabulary, so it is built only when a request needs it."""
        adapter = _TokenizerAdapter(self._tokenizer, self._vocab_size, self._stop_tokens)
        return llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(adapter), eos_token=sorted(self._stop_tokens)
        )


class _TokenizerAdapter:
    """A `Tokenizer` with the attributes that `llguidance.TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_tokens: Set[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(stop_tokens)
        pieces = [tokenizer.piece(token) for token in range(vocab_size)]
        self.tokens = [piece or b"<unused>" for piece in pieces]
        # No text in a grammar matches a special token, so an id with no piece is never allowed.
        unused = [token for token, piece in enumerate(pieces) if not piece]
        controls = tokenizer.vocabulary.controls.values()
        self.special_token_ids = sorted({*controls, *stop_tokens, *unused})

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode_fragment(text)
