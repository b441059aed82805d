"""What a chat template can do, found by rendering small conversations with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

from ..events import Effort
from ..replies.dialects import Dialect, dialect_of

Plain = dict[str, Any]
# Messages, tools and options to the rendering, which is empty if the template refuses them.
Probe = Callable[[list[Plain], list[Plain] | None, Plain], str]

_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_THINKING = [("<think>", "</think>"), ("[THINK]", "[/THINK]")]


@dataclass(frozen=True)
class Traits:
    dialect: Dialect | None  # None if it has no place for tools, or one that we cannot read
    takes_late_system: bool
    thinking: tuple[str, str] | None  # the markers, if it knows of reasoning
    efforts: tuple[Effort, ...]  # the values of `reasoning_effort` that it accepts

    @staticmethod
    def of(source: str, render: Probe) -> "Traits":
        question = {"role": "user", "content": "Why?"}
        function = {"name": "probe_tool", "arguments": {"probe": 1}}
        parameters = {"type": "object", "properties": {"probe": {"type": "integer"}}}
        tool = {"name": "probe_tool", "description": "Described.", "parameters": parameters}
        round_trip: list[Plain] = [
            {"role": "system", "content": "."},
            question,
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": "123456789", "type": "function", "function": function}],
            },
            {"role": "tool", "content": "Result.", "tool_call_id": "123456789"},
        ]
        tools = [{"type": "function", "function": tool}]
        text = render(round_trip, tools, {})
        dialect = dialect_of(text, "probe_tool") if "Described." in text else None
        if not dialect:
            round_trip[2:] = [
                {"role": "assistant", "content": "."},
                question | {"content": "Result."},
            ]
        late = render([*round_trip, {"role": "system", "content": "Late."}], tools, {})
        efforts = _EFFORTS if "reasoning_effort" in source else ()
        return Traits(
            dialect,
            "Late." in late.partition("Result.")[2],
            next((markers for markers in _THINKING if markers[1] in source), None),
            tuple(e for e in efforts if render([question], None, {"reasoning_effort": e})),
        )

    def options(self, thinking: bool | None, effort: Effort | None) -> Plain:
        """The template's variables for a wish. Those that it ignores would only split the cache."""
        options: Plain = {}
        if thinking is not None and self.thinking:
            options["enable_thinking"] = thinking
        if "none" in self.efforts and thinking is not None:  # the effort is its only switch
            effort = (effort or "high") if thinking else "none"
        elif thinking is False:
            effort = None
        accepted = [e for e in reversed(self.efforts) if (e == "none") == (effort == "none")]
        if effort and accepted:
            wanted = _EFFORTS.index(effort)
            options["reasoning_effort"] = min(
                accepted, key=lambda e: abs(_EFFORTS.index(e) - wanted)
            )
        return options
