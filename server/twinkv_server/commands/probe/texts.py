"""The words of a probe. They are data, since a model with a small grammar needs its own."""

import re
from pathlib import Path

from pydantic import Field, model_validator

from twinkv_common.errors import RequestError, StartupError

from ...api.wire import Shape, decode
from ...model_files import read_text


class Marker(Shape):
    animal: str
    name: str
    colour: str
    friend: str

    def facts_in(self, text: str) -> int:
        facts = (self.name, self.colour, self.friend)
        return sum(
            bool(re.search(rf"\b{re.escape(fact)}\b", text, re.IGNORECASE)) for fact in facts
        )

    def fill(self, form: str) -> str:
        return re.sub(
            r"\{(animal|name|colour|friend)\}", lambda found: getattr(self, found[1]), form
        )


class Texts(Shape):
    ctx: int = Field(ge=64)
    system: str
    record: str
    question: str
    casts: list[list[Marker]] = Field(min_length=2, max_length=2)
    fillers: list[str] = Field(min_length=5)
    padding: str = ""
    padding_repeats: int = Field(0, ge=0)
    story: str
    reply_tokens: int = Field(ge=1)

    @model_validator(mode="after")
    def _two_markers_each(self) -> "Texts":
        if any(len(cast) != 2 for cast in self.casts):
            raise ValueError("each of the casts needs two markers")
        return self

    @staticmethod
    def load(given: Path | None, model_folder: Path) -> "Texts":
        own = model_folder / "probe.json"
        path = given or (own if own.exists() else Path(__file__).with_name("chat.json"))
        try:
            return decode(Texts, read_text(path).encode())
        except RequestError as error:
            raise StartupError(f"{path} is not a probe's texts ({error}): correct it") from error

    def filler(self, number: int) -> str:
        first = number * self.padding_repeats
        padding = (self.padding.replace("{n}", str(first + n)) for n in range(self.padding_repeats))
        return self.fillers[number % len(self.fillers)] + "".join(padding)
