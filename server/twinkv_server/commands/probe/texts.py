"""The words of a probe. They are data, since a model with a small grammar needs its own."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import Field, StringConstraints, model_validator

from twinkv_common.errors import RequestError, StartupError

from ...api.shared.validation import Shape, decode
from ...model_files import read_text

FACTS_PER_MARKER = 3

# A fact is searched for as a whole word. An empty one is in any reply, and a padded one in few.
_Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Marker(Shape):
    """An animal, and the facts about it that the model is told and later asked for."""

    animal: _Word
    name: _Word
    colour: _Word
    friend: _Word

    def facts_in(self, text: str) -> int:
        found = [
            fact
            for fact in (self.name, self.colour, self.friend)
            if re.search(rf"\b{re.escape(fact)}\b", text, re.IGNORECASE)
        ]
        return len(found)

    def fill(self, form: str) -> str:
        """Replace `{animal}` and the like. Other braces stay as they are."""
        return re.sub(
            r"\{(animal|name|colour|friend)\}", lambda found: getattr(self, found[1]), form
        )


class Texts(Shape):
    """The contents of a `probe.json`. Any thread may read it."""

    ctx: int = Field(ge=64)
    system: str
    record: str  # tells the model a marker
    question: str
    casts: list[list[Marker]] = Field(min_length=2, max_length=2)  # one for each conversation
    fillers: list[str] = Field(min_length=5)
    padding: str = ""  # follows each filler, with a running number for `{n}`
    padding_repeats: int = Field(0, ge=0)
    story: str  # asks for a long reply
    reply_tokens: int = Field(ge=1)

    @model_validator(mode="after")
    def _two_markers_each(self) -> "Texts":
        if any(len(cast) != 2 for cast in self.casts):
            raise ValueError("each of the casts needs two markers")
        return self

    @staticmethod
    def load(given: Path | None, model_folder: Path) -> "Texts":
        if given:
            path = given
        elif (model_folder / "probe.json").exists():
            path = model_folder / "probe.json"
        else:
            path = Path(__file__).with_name("chat.json")
        try:
            return decode(Texts, read_text(path).encode())
        except RequestError as error:
            raise StartupError(f"{path} is not a probe's texts ({error}): correct it") from error

    def filler(self, number: int) -> str:
        first = number * self.padding_repeats
        padding = (self.padding.replace("{n}", str(first + n)) for n in range(self.padding_repeats))
        return self.fillers[number % len(self.fillers)] + "".join(padding)
