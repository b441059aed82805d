"""Recovers a custom tool's free text from the arguments that the model writes."""

import json
import re

_INPUT_START = re.compile(r'(?<!\\)"input"\s*:\s*"')
# The part of a JSON string that can be decoded already. It ends at the closing quote, or before an
# escape that has not fully arrived.
_DECODABLE = re.compile(
    r"""(?:
        [^"\\]+                 # ordinary characters
      | \\[^u]                  # a short escape
      | \\ud[89ab]..\\u....     # both halves of a surrogate pair
      | \\u(?!d[89ab])....      # any other Unicode escape
    )*+""",
    re.IGNORECASE | re.VERBOSE,
)


class CustomInputDecoder:
    """Decodes the string in `{"input": "..."}` while that JSON arrives in pieces."""

    def __init__(self) -> None:
        self._pending = ""
        self._started = False

    def feed(self, arguments: str) -> str:
        """The text that this next piece of the arguments adds."""
        if self._started and self._pending.startswith('"'):
            return ""  # the string has ended
        self._pending += arguments
        if not self._started:
            start = _INPUT_START.search(self._pending)
            if start is None:
                return ""
            self._pending = self._pending[start.end() :]
            self._started = True

        decodable = _DECODABLE.match(self._pending)
        assert decodable  # the pattern matches an empty string too
        self._pending = self._pending[decodable.end() :]
        try:
            return str(json.loads(f'"{decodable.group()}"'))
        except ValueError:
            return ""  # the reply parser reports a call with a bad escape as broken
