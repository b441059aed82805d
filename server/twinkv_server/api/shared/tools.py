"""Tools and their calls, as a request gives them."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ...json_input import Json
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


def warn_of_skipped_tool(tool_type: str, warnings: Warnings) -> None:
    warnings.add(
        f"a tool of type {tool_type} was left out: only functions that the client runs are served"
    )
