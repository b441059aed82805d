"""A custom tool's free text, decoded while its JSON arrives."""

import json

import pytest

from twinkv_server.api.responses.custom_input import CustomInputDecoder

TEXT = 'a "line"\n\\ é 🙂 # end'


@pytest.mark.parametrize("size", range(1, 14))
def test_the_text_is_the_same_wherever_an_escape_is_split(size):
    arguments = json.dumps({"why": 'say "input": "no"', "input": TEXT, "after": "more"})
    decoder = CustomInputDecoder()
    pieces = [decoder.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)]
    assert "".join(pieces) == TEXT
