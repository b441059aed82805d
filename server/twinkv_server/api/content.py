"""Message content and tools, in the forms that the three APIs share."""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from .wire import Json, Shape, or_string

# Claude Code opens its system text with this line, which changes with every request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text")

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]+$")]
Arguments = Annotated[
    str, BeforeValidator(lambda v: json.dumps(v) if isinstance(v, dict) else v or "")
]


class Part(Shape):
    type: Annotated[str, Field(pattern=r"^\w{1,64}$")]
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _text_is_there(self) -> "Part":
        if self.type in _TEXT_TYPES and self.text is None:
            raise ValueError("a text part needs its text")
        return self


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


Parts = Annotated[list[Part], or_string(text_part)]


class Warnings(dict[str, None]):
    """A set that keeps its order."""

    def add(self, warning: str) -> None:
        self[warning] = None


def text_of(parts: Iterable[Part], warnings: Warnings, joint: str = "\n") -> str:
    """Anything but text becomes a note, so that one screenshot does not end a conversation."""
    texts = []
    for part in parts:
        text = part.refusal if part.text is None else part.text
        if text is None:
            text = f"[{part.type} omitted: this model reads text only]"
            warnings.add(
                f"a part of type {part.type} was replaced by a note: the model reads text only"
            )
        texts.append(text)
    return joint.join(filter(None, texts))


def system_text(parts: Iterable[Part], warnings: Warnings) -> str:
    return _BILLING_LINE.sub("", text_of(parts, warnings))


def function_tool(name: str, description: str | None, parameters: Json | None) -> dict[str, Any]:
    """A tool as templates expect it."""
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def skip_tool(kind: str, warnings: Warnings) -> None:
    warnings.add(
        f"a tool of type {kind} was left out: only functions that the client runs are served"
    )
