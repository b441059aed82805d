"""What all the requests of a server share, and the checks that come before any compute."""

from dataclasses import dataclass

from twinkv_common.conversation import Conversation
from twinkv_common.errors import RequestError
from twinkv_common.planner import Plan, Planner
from twinkv_common.sizing import Limits

from .events import Ask
from .model import Model
from .worker import Worker


@dataclass(frozen=True)
class Service:
    model: Model
    limits: Limits
    backend: str
    planner: Planner
    worker: Worker

    def plan(self, ask: Ask) -> Plan:
        """Slow for a long prompt, so it runs on neither the event loop nor the device thread."""
        model = self.model
        self._check_ids(list(ask.sampling.get("logit_bias", ())), "logit_bias")
        if isinstance(ask.prompt, Conversation):
            if not model.template:
                raise RequestError("this model has no chat template: serve it with --chat-template")
            return self.planner.plan_chat(ask.prompt, model.template, ask.max_tokens)
        if isinstance(ask.prompt, list):
            self._check_ids(ask.prompt, "prompt")
            return self.planner.plan_text(ask.prompt)
        prefix, tokens = model.tokenizer.vocabulary.prefix, model.tokenizer.encode(ask.prompt)
        return self.planner.plan_text(tokens if tokens[:1] == prefix else prefix + tokens)

    def _check_ids(self, tokens: list[int], field: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.model.spec.vocab:
            raise RequestError(
                f"{field}: token ids run from 0 to {self.model.spec.vocab - 1}", field
            )
