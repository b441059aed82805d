"""When to draft a reply's next tokens, and drafts copied from its own context."""

from ..model.sizing import Limits
from ..tokens import searchable

_FIRST_REST = 4  # steps
_LONGEST_REST = 64
_MATCH_LENGTHS = (4, 12)
# So short a match is often chance, and is trusted only where drafting was asked for by name.
_EAGER_MATCH_LENGTHS = (2, 4, 12)


class Drafter:
    """One for each running request. Only the device thread uses it."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._context = ""  # the tokens searched so far
        self._draft: list[int] = []  # what that search found
        self._rest = 0  # steps until the next draft
        self._last_rest = 0

    @property
    def ready(self) -> bool:
        return self._limits.draft > 0 and not self._rest

    def from_context(self, tokens: list[int]) -> list[int]:
        """What followed the last time that the context ended as it does now."""
        if len(tokens) > len(self._context):
            self._context += searchable(tokens[len(self._context) :])
            self._draft = self._search(tokens)
        return self._draft

    def observe(self, drafted: int, accepted: int) -> None:
        """Each draft in a row that does not pay doubles the rest before the next."""
        if not drafted:
            self._rest = max(self._rest - 1, 0)
        elif accepted < min(self._limits.break_even, drafted):
            self._last_rest = min(max(2 * self._last_rest, _FIRST_REST), _LONGEST_REST)
            self._rest = self._last_rest
        else:
            self._last_rest = 0

    def _search(self, tokens: list[int]) -> list[int]:
        """The longest match wins. The shortest is tried first, as most searches find nothing."""
        lengths = _MATCH_LENGTHS if self._limits.break_even else _EAGER_MATCH_LENGTHS
        match_end = None
        for length in lengths:
            start = self._context.rfind(self._context[-length:], 0, -1)
            if start < 0:
                break
            match_end = start + length
        if match_end is None:
            return []
        size = self._limits.draft
        following = tokens[match_end : match_end + size]
        return (following * size)[:size]  # a match close to the end is a loop, so it repeats
