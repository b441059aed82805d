"""A coding agent's requests: tasks of several file reads, with a reminder on the current task."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

Message = dict[str, str]

REMINDER = "\n\n<system-reminder>Read before you edit.</system-reminder>"
_NAMES = ("count", "index", "total", "path", "line", "state", "value", "limit", "name", "size")


def filler(tokens: int, seed: int, count: Callable[[str], int]) -> str:
    """Code-like text of at least that many tokens, and less than one line more."""
    rng = random.Random(seed)
    lines = []
    total = 0
    while total < tokens:
        line = "{} = get_{}({}, {})\n".format(*rng.choices(_NAMES, k=4))
        lines.append(line)
        total += count(line)
    return "".join(lines)


@dataclass
class Trace:
    """One conversation, which grows as its turns are taken. One thread uses it."""

    count: Callable[[str], int]  # a text's tokens
    tasks: int = 3
    reads: int = 3  # in each task
    opening: str = ""  # the first words of the system prompt
    messages: list[Message] = field(default_factory=list)

    def turns(self) -> Iterator[str]:
        """Sets `messages` to each request in turn, and names it. Append the reply in between."""
        system = self.opening + filler(1000, seed=0, count=self.count)
        self.messages = [{"role": "system", "content": system}]
        for task in range(self.tasks):
            order = f"Fix bug {task + 1}."
            message = {"role": "user", "content": order + REMINDER}
            self.messages.append(message)
            yield "lost reminder" if task else "first"
            for read in range(self.reads):
                content = filler(400, seed=1 + task * self.reads + read, count=self.count)
                self.messages.append({"role": "user", "content": content})
                yield "file read"
            if task + 1 < self.tasks:
                message["content"] = order  # only the current task has the reminder
