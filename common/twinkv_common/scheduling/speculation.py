"""When to guess a reply's next tokens, and guesses taken from its own context."""

from ..model.sizing import Limits

_LONGEST_REST = 64  # steps


class Drafter:
    """One per running request."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._text = ""  # the context, a character to a token, which `str` searches at C speed
        self._rest = self._last_rest = 0

    @property
    def ready(self) -> bool:
        return self._limits.draft > 0 and not self._rest

    def from_context(self, tokens: list[int]) -> list[int]:
        """What followed the last time that the context ended as it does now."""
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        # A short match is often chance, so it is trusted only where drafting was asked for.
        for length in (12, 4) if self._limits.break_even else (12, 4, 2):
            if (at := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                following = tokens[at + length : at + length + self._limits.draft]
                return (following * self._limits.draft)[: self._limits.draft]
        return []

    def observe(self, drafted: int, accepted: int) -> None:
        """Each draft in a row that does not pay doubles the rest before the next."""
        if not drafted:
            self._rest = max(self._rest - 1, 0)
        elif accepted < min(self._limits.break_even, drafted):
            self._rest = self._last_rest = min(2 * self._last_rest or 4, _LONGEST_REST)
        else:
            self._last_rest = 0
