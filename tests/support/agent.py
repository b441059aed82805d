"""A coding agent's requests in each API's shape, for a scripted model with Qwen3.5's template."""

import json

from tests.support.families import OPENED, SCHEMA, xml
from twinkv_server.commands.bench.trace import REMINDER, filler

THOUGHT = "Let me look."
TOOL_NAMES = ["read", *(f"tool_{number}" for number in range(19))]
ROUND_TOKENS = 400  # at least
MADE_UP_ROUNDS_PER_TASK = 20


def code(lines, seed):
    return filler(lines, seed, count=lambda line: 1)


class Agent:
    """It replays all that it is given, and keeps a reminder on the current task alone.

    A subclass has an API's `path`, `body`, `take` (a response), and the items of a history.
    """

    system = code(300, seed=0)
    description = code(20, seed=1)

    def __init__(self):
        self.items = []
        self.rounds = 0
        self.call_id = None  # of the latest reply

    def make_up_history(self, tokens):
        """Add finished tasks of at least this many tokens, without asking a server."""
        while self.rounds * ROUND_TOKENS < tokens:
            if self.rounds % MADE_UP_ROUNDS_PER_TASK == 0:
                self.items.append({"role": "user", "content": f"Fix bug {self.rounds}."})
            self.call_id = f"call_{self.rounds}"
            self.items += self.call(self.arguments())
            self.add_result()
        self.items.append({"role": "assistant", "content": "Done."})

    def task(self, rounds):
        """Yields what the model should say to each request. `take` its response in between."""
        order = f"Fix bug {self.rounds}."
        message = {"role": "user", "content": order + REMINDER}
        self.items.append(message)
        for _ in range(rounds):
            yield OPENED + xml([("read", self.arguments())])
            self.add_result()
        yield OPENED + "Done."
        message["content"] = order

    def arguments(self):
        return {"path": f"src/file_{self.rounds}.py", "lines": [1, 40]}

    def add_result(self):
        self.rounds += 1
        self.items.append(self.result(code(34, seed=self.rounds)))


class ChatAgent(Agent):
    path = "/v1/chat/completions"

    def body(self):
        functions = [
            {"name": name, "description": self.description, "parameters": SCHEMA}
            for name in TOOL_NAMES
        ]
        return {
            "messages": [{"role": "system", "content": self.system}, *self.items],
            "tools": [{"type": "function", "function": function} for function in functions],
        }

    def take(self, response):
        message = response["choices"][0]["message"]
        self.items.append(message)
        for call in message.get("tool_calls") or []:
            self.call_id = call["id"]

    def call(self, arguments):
        function = {"name": "read", "arguments": json.dumps(arguments)}
        calls = [{"id": self.call_id, "type": "function", "function": function}]
        return [{"role": "assistant", "reasoning_content": THOUGHT, "tool_calls": calls}]

    def result(self, text):
        return {"role": "tool", "tool_call_id": self.call_id, "content": text}


class MessagesAgent(Agent):
    path = "/v1/messages"

    def body(self):
        return {
            "system": self.system,
            "messages": self.items,
            "tools": [
                {"name": name, "description": self.description, "input_schema": SCHEMA}
                for name in TOOL_NAMES
            ],
            "thinking": {"type": "adaptive"},
        }

    def take(self, response):
        self.items.append({"role": "assistant", "content": response["content"]})
        self.call_id = response["content"][-1].get("id")

    def call(self, arguments):
        thought = {"type": "thinking", "thinking": THOUGHT, "signature": self.call_id}
        call = {"type": "tool_use", "id": self.call_id, "name": "read", "input": arguments}
        return [{"role": "assistant", "content": [thought, call]}]

    def result(self, text):
        block = {"type": "tool_result", "tool_use_id": self.call_id, "content": text}
        return {"role": "user", "content": [block]}


class ResponsesAgent(Agent):
    path = "/v1/responses"

    def body(self):
        shared = {"type": "function", "description": self.description, "parameters": SCHEMA}
        return {
            "instructions": self.system,
            "input": self.items,
            "tools": [{"name": name, **shared} for name in TOOL_NAMES],
        }

    def take(self, response):
        self.items += response["output"]
        self.call_id = response["output"][-1].get("call_id")

    def call(self, arguments):
        thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": THOUGHT}]}
        call = {"call_id": self.call_id, "name": "read", "arguments": json.dumps(arguments)}
        return [thought, {"type": "function_call", **call}]

    def result(self, text):
        return {"type": "function_call_output", "call_id": self.call_id, "output": text}


AGENTS = {"chat": ChatAgent, "messages": MessagesAgent, "responses": ResponsesAgent}
