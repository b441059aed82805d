"""Tools and their calls, as a request gives them."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ...json_input import Json
from ...replies.calls import dump_json
from .content import Warnings


def _as_json_text(arguments: Any) -> Any:
    if isinstance(arguments, dict):
        return json.dumps(arguments)
    return arguments or ""


ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]+$")]
Arguments = Annotated[str, BeforeValidator(_as_json_text)]  # JSON text, an object or null


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    """A tool in the form that chat templates expect."""
    function = {
        "name": name,
        "description": description or "",
        "parameters": parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function}


def describe_loaded(functions: Sequence[Json]) -> str:
    """What the model reads where deferred tools are loaded."""
    if not functions:
        return "No tool was found."
    listing = "\n".join(map(dump_json, functions))
    return f"These tools can be called from now on:\n<tools>\n{listing}\n</tools>"


def warn_of_skipped_tool(tool_type: str, warnings: Warnings) -> None:
    warnings.add(
        f"a tool of type {tool_type} was left out: only functions that the client runs are served"
    )
