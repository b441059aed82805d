"""One probe conversation: M1 early, M2 late, across the limit, then questions on branches."""

import secrets
from dataclasses import dataclass, field, replace

from ..client import Remote
from .texts import Marker, Texts

_M2_AT = 0.62  # of the context: a cut keeps a little under its last half
_STORIES_AT = 0.85  # from here the replies are long, so that the limit is likely to fall in one


@dataclass
class Outcome:
    replies: list[str] = field(default_factory=list)
    recalled: list[int] = field(default_factory=lambda: [0, 0])  # M1 in part, and M2 whole
    m1_whole: int = 0
    shifts: int = 0  # the most on one branch
    longest: int = 0  # the most tokens in a context
    drafted: int = 0
    accepted: int = 0


@dataclass
class Dialogue:
    remote: Remote
    texts: Texts
    outcome: Outcome = field(default_factory=Outcome)
    messages: tuple[dict[str, str], ...] = ()
    key: str = field(default_factory=lambda: secrets.token_hex(8))
    size: int = 0
    shifts: int = 0

    def say(self, text: str) -> str:
        head = [{"role": "system", "content": self.texts.system}]
        asked = (*self.messages, {"role": "user", "content": text})
        body = {
            "messages": [*head, *asked],
            "max_tokens": self.texts.reply_tokens,
            "prompt_cache_key": self.key,
        }
        chunks = list(self.remote.chat(body | {"temperature": 0, "reasoning_effort": "none"}))
        reply = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
        report, outcome = chunks[-1]["twinkv"], self.outcome
        self.messages = (*asked, {"role": "assistant", "content": reply})
        self.size, self.shifts = chunks[-1]["usage"]["total_tokens"], self.shifts + report["shifts"]
        outcome.replies.append(reply)
        outcome.shifts, outcome.longest = (
            max(outcome.shifts, self.shifts),
            max(outcome.longest, self.size),
        )
        outcome.drafted += report["drafted"]
        outcome.accepted += report["accepted"]
        return reply

    def compose(self, cast: list[Marker], ctx: int) -> list[str]:
        """On a server with room for it all, find the turns that just cross a context of `ctx`."""
        self.say(cast[0].fill(self.texts.record))
        while self.size < _M2_AT * ctx:
            self.say(self.texts.filler(len(self.messages) // 2))
        self.say(cast[1].fill(self.texts.record))
        while self.size <= ctx:
            self.say(
                self.texts.story
                if self.size >= _STORIES_AT * ctx
                else self.texts.filler(len(self.messages) // 2)
            )
        return [message["content"] for message in self.messages[::2]]

    def question(self, cast: list[Marker], branches: int) -> Outcome:
        for number in range(branches):
            branch = replace(self)
            branch.say(self.texts.filler(number))
            m1, m2 = (
                marker.facts_in(replace(branch).say(marker.fill(self.texts.question)))
                for marker in cast
            )
            self.outcome.recalled[0] += m1 > 0
            self.outcome.recalled[1] += m2 == 3
            self.outcome.m1_whole += m1 == 3
        return self.outcome
