"""A coding agent's requests: tasks of several file reads, with a reminder on the current task."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

Message = dict[str, str]

REMINDER = "\n\n<system-reminder>Read before you edit.</system-reminder>"
_NAMES = ("count", "index", "total", "path", "line", "state", "value", "limit", "name", "size")


def filler(tokens: int, seed: int, count: Callable[[str], int]) -> str:
    """Code-like text of at least that many tokens, and less than one line more."""
    rng, lines, total = random.Random(seed), [], 0
    while total < tokens:
        lines.append("{} = get_{}({}, {})\n".format(*rng.choices(_NAMES, k=4)))
        total += count(lines[-1])
    return "".join(lines)


@dataclass
class Trace:
    count: Callable[[str], int]
    tasks: int = 3
    reads: int = 3
    opening: str = ""
    messages: list[Message] = field(default_factory=list)

    def turns(self) -> Iterator[str]:
        """Sets `messages` to each request in turn, and names it. Append the reply in between."""
        self.messages = [{"role": "system", "content": self.opening + filler(1000, 0, self.count)}]
        current: Message = {}
        for task in range(self.tasks):
            if current:
                current["content"] = current["content"].removesuffix(REMINDER)
            current = {"role": "user", "content": f"Fix bug {task + 1}.{REMINDER}"}
            self.messages.append(current)
            yield "lost reminder" if task else "first"
            for read in range(self.reads):
                content = filler(400, 1 + task * self.reads + read, self.count)
                self.messages.append({"role": "user", "content": content})
                yield "file read"
