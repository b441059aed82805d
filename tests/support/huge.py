"""Conversations with 8 MiB of text in some part of them, in the shape of each API."""

import json
from dataclasses import dataclass, field

from twinkv_server.commands.bench.trace import filler

HUGE_CHARACTERS = 8 << 20
PATHS = ["/v1/chat/completions", "/v1/messages", "/v1/responses"]
_PAGE = filler(4000, seed=0, count=len)


def pages():
    """Texts of 4 KB that differ, so that no cache of tokens helps."""
    return [f"{number}\n{_PAGE}" for number in range(HUGE_CHARACTERS // len(_PAGE))]


def huge():
    return "".join(pages())


@dataclass
class Round:
    """A reply with one call for each result."""

    results: list
    thought: str = ""
    path: str = "a"

    def calls(self, number):
        return {f"call_{number}_{index}": result for index, result in enumerate(self.results)}


@dataclass
class Dialogue:
    system: str = "Be brief."
    tools: list = field(default_factory=lambda: ["Read."])  # their descriptions
    old_tasks: list = field(default_factory=lambda: ["An old task."])
    task: str = "The task."
    rounds: list = field(
        default_factory=lambda: [Round(["An old result."]), Round(["The result."])]
    )

    def body(self, path):
        turns = []
        for text in self.old_tasks:
            turns += [{"role": "user", "content": text}, {"role": "assistant", "content": "Fine."}]
        turns.append({"role": "user", "content": self.task})
        tools = [{"name": f"t{n}", "description": text} for n, text in enumerate(self.tools)]
        if path.startswith("/v1/messages"):
            return self._messages(turns, tools)
        if path == "/v1/responses":
            return self._responses(turns, tools)
        return self._chat(turns, tools)

    def _chat(self, turns, tools):
        for number, one in enumerate(self.rounds):
            function = {"name": "t0", "arguments": json.dumps({"path": one.path})}
            calls = [{"id": call, "function": function} for call in one.calls(number)]
            turns.append({"role": "assistant", "reasoning": one.thought, "tool_calls": calls})
            for call, result in one.calls(number).items():
                turns.append({"role": "tool", "tool_call_id": call, "content": result})
        return {
            "messages": [{"role": "system", "content": self.system}, *turns],
            "tools": [{"function": tool} for tool in tools],
        }

    def _messages(self, turns, tools):
        for number, one in enumerate(self.rounds):
            blocks = [{"type": "thinking", "thinking": one.thought}]
            results = []
            for call, result in one.calls(number).items():
                arguments = {"path": one.path}
                blocks.append({"type": "tool_use", "id": call, "name": "t0", "input": arguments})
                results.append({"type": "tool_result", "tool_use_id": call, "content": result})
            turns.append({"role": "assistant", "content": blocks})
            turns.append({"role": "user", "content": results})
        return {
            "system": self.system,
            "messages": turns,
            "tools": [tool | {"input_schema": {}} for tool in tools],
        }

    def _responses(self, turns, tools):
        for number, one in enumerate(self.rounds):
            turns.append({"type": "reasoning", "content": one.thought})
            function = {"name": "t0", "arguments": json.dumps({"path": one.path})}
            for call in one.calls(number):
                turns.append({"type": "function_call", "call_id": call, **function})
            for call, result in one.calls(number).items():
                turns.append({"type": "function_call_output", "call_id": call, "output": result})
        return {
            "instructions": self.system,
            "input": turns,
            "tools": [tool | {"type": "function"} for tool in tools],
            "truncation": "auto",
        }


# No cut may drop the huge part of these. A thought counts only where the template renders it.
NEVER_FITS = {
    "system prompt": lambda: Dialogue(system=huge()),
    "tool description": lambda: Dialogue(tools=[huge()]),
    "list of tools": lambda: Dialogue(tools=pages()[:2000]),
    "first task": lambda: Dialogue(old_tasks=[], task=huge(), rounds=[]),
    "task in Chinese": lambda: Dialogue(task="请修复这个错误。" * (HUGE_CHARACTERS // 48)),
    "task with rounds": lambda: Dialogue(task=huge()),
    "last result": lambda: Dialogue(rounds=[Round(["Old."]), Round([huge()])]),
    "last round of many results": lambda: Dialogue(rounds=[Round(pages())]),
    "last call": lambda: Dialogue(rounds=[Round(["The result."], path=huge())]),
    "last thought": lambda: Dialogue(rounds=[Round(["The result."], thought=huge())]),
}
FITS_WHEN_CUT = {
    "old task": lambda: Dialogue(old_tasks=[huge(), "An old task."]),
    "old result": lambda: Dialogue(rounds=[Round([huge()]), Round(["The result."])]),
    "history of many tasks": lambda: Dialogue(old_tasks=pages()),
    "task of many rounds": lambda: Dialogue(
        rounds=[*(Round([page]) for page in pages()), Round(["The result."])]
    ),
}
