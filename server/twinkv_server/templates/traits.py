"""What a chat template can do, found by rendering small conversations with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

from ..events import Effort
from ..replies.dialects import Dialect, detect_dialect
from ..replies.dialects.base import PROBE_PARAMETER, PROBE_TOOL
from .inputs import JsonObject

# Renders messages, tools and options. The text is empty if the template refuses them.
TryRender = Callable[[list[JsonObject], list[JsonObject] | None, JsonObject], str]

_EFFORTS: tuple[Effort, ...] = get_args(Effort)  # They run from the least to the most.
_THINKING_MARKERS = [("<think>", "</think>"), ("[THINK]", "[/THINK]")]

# The probes look for these texts in what the template renders.
_DESCRIPTION = "Described."
_RESULT = "Result."
_LATE_SYSTEM = "Late."

_SYSTEM: JsonObject = {"role": "system", "content": "."}
_QUESTION: JsonObject = {"role": "user", "content": "Why?"}
_TOOL: JsonObject = {
    "type": "function",
    "function": {
        "name": PROBE_TOOL,
        "description": _DESCRIPTION,
        "parameters": {"type": "object", "properties": {PROBE_PARAMETER: {"type": "integer"}}},
    },
}
_CALL: JsonObject = {
    "id": "123456789",
    "type": "function",
    "function": {"name": PROBE_TOOL, "arguments": {PROBE_PARAMETER: 1}},
}
_HISTORY_WITH_CALL: list[JsonObject] = [
    _SYSTEM,
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": _RESULT, "tool_call_id": _CALL["id"]},
]
_HISTORY_WITHOUT_CALL: list[JsonObject] = [
    _SYSTEM,
    _QUESTION,
    {"role": "assistant", "content": "."},
    {"role": "user", "content": _RESULT},
]


@dataclass(frozen=True)
class Traits:
    """What one template can do. It is found at start-up, and the thread pool reads it."""

    dialect: Dialect | None  # None if the template ignores tools, or its dialect is unknown.
    takes_late_system: bool  # It renders a system message in mid-conversation where it stands.
    thinking: tuple[str, str] | None  # The markers that open and close a thought, if it has any.
    efforts: tuple[Effort, ...]  # The values of `reasoning_effort` that it accepts.

    def options(self, thinking: bool | None, effort: Effort | None) -> JsonObject:
        """The template variables for a request's settings. None leaves a setting to the template.

        Variables that the template ignores are left out, because they would only split the cache.
        """
        options: JsonObject = {}
        if thinking is not None and self.thinking:
            options["enable_thinking"] = thinking
        # A template that accepts an effort of "none" has no other switch for thinking.
        effort_is_switch = "none" in self.efforts
        if thinking is False:
            effort = "none"
        elif thinking and effort_is_switch and not effort:
            effort = "high"
        if effort:
            nearest = self._nearest_effort(effort)
            if nearest:
                options["reasoning_effort"] = nearest
        return options

    def _nearest_effort(self, wanted: Effort) -> Effort | None:
        """The higher effort wins a tie. "none" neither replaces another effort nor is replaced."""
        if wanted in self.efforts:
            return wanted
        if wanted == "none":
            return None
        highest_first = [effort for effort in reversed(self.efforts) if effort != "none"]
        return min(
            highest_first,
            key=lambda effort: abs(_EFFORTS.index(effort) - _EFFORTS.index(wanted)),
            default=None,
        )


def probe_traits(source: str, render: TryRender) -> Traits:
    dialect = _probe_dialect(render)
    return Traits(
        dialect=dialect,
        takes_late_system=_probe_late_system(render, dialect),
        thinking=_thinking_markers(source),
        efforts=_probe_efforts(source, render),
    )


def _probe_dialect(render: TryRender) -> Dialect | None:
    text = render(_HISTORY_WITH_CALL, [_TOOL], {})
    if _DESCRIPTION not in text:  # The model would never be told of its tools.
        return None
    return detect_dialect(text)


def _probe_late_system(render: TryRender, dialect: Dialect | None) -> bool:
    history = _HISTORY_WITH_CALL if dialect else _HISTORY_WITHOUT_CALL
    text = render([*history, {"role": "system", "content": _LATE_SYSTEM}], [_TOOL], {})
    _, _, after_result = text.partition(_RESULT)
    return _LATE_SYSTEM in after_result


def _thinking_markers(source: str) -> tuple[str, str] | None:
    for opener, closer in _THINKING_MARKERS:
        if closer in source:
            return opener, closer
    return None


def _probe_efforts(source: str, render: TryRender) -> tuple[Effort, ...]:
    if "reasoning_effort" not in source:
        return ()
    return tuple(
        effort for effort in _EFFORTS if render([_QUESTION], None, {"reasoning_effort": effort})
    )
