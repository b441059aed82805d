"""What all the requests of a server share, and all that is settled before any compute."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from twinkv_common.errors import RequestError
from twinkv_common.history.conversation import Conversation, Message
from twinkv_common.history.plan import Plan
from twinkv_common.history.planner import Planner
from twinkv_common.history.visible import conversation_key
from twinkv_common.model.sizing import Limits

from ..disk.folder import Folder
from ..events import GenerationRequest
from ..limits import check_counts, check_length
from ..replies.dialects import Hermes
from ..replies.grammar import Constraint
from ..replies.parser import Syntax
from ..templates.repair import pair_results
from ..templates.template import ChatTemplate
from .backends import Backend
from .model import Model
from .monitor import Monitor
from .worker import UnavailableError, Worker

_TITLE = 100  # characters


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    syntax: Syntax = field(default_factory=Syntax)
    constraint: Constraint | None = None
    warnings: tuple[str, ...] = ()
    shown_as: tuple[str, str] = ("", "Bare prompts")  # the conversation's key and title


@dataclass(frozen=True)
class Service:
    model: Model
    limits: Limits
    backend: Backend
    planner: Planner
    worker: Worker
    thinking: bool | None = None  # for the requests that do not say; None leaves it to the template

    max_queue: int = 256
    folder: Folder | None = None
    replica: int | None = None  # its number, in a cluster
    monitor: Monitor = field(default_factory=Monitor)
    _foresight: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))

    def __post_init__(self) -> None:
        gauge, folder = self.monitor.gauge, self.folder
        gauge("healthy", "1 while a request would be served", lambda: self.worker.healthy)
        gauge("engine_failures", "Each empties the cache", lambda: self.worker.epoch)
        gauge("cache_used_bytes", "KV and checkpoints", lambda: self.worker.used_bytes)
        gauge("cache_budget_bytes", "The most for them", lambda: self.limits.cache_bytes)
        gauge("peak_memory_bytes", "The GPU's, else the process's", self.backend.peak_bytes)
        gauge("disk_saving", "1 while states are saved", lambda: bool(folder and folder.saving))
        gauge("disk_used_bytes", "By all models", lambda: folder.used if folder else 0)
        gauge("disk_written_bytes", "Since the start", lambda: folder.written if folder else 0)

    def stop(self) -> None:
        """Returns when every state has been saved."""
        if self.folder:
            self.folder.lift_rate()
        self.worker.stop()
        if self.folder:
            self.folder.close()

    def facts(self) -> dict[str, Any]:
        spec, limits = self.model.spec, self.limits
        return {
            "backend": self.backend.name,
            "device": self.backend.device.name,
            "device_kind": self.backend.device.kind,
            "history": self.planner.history,
            "dtype": limits.dtype,
            "bits": spec.bits,
            "weight_bytes": spec.weight_bytes(limits.itemsize),
            "cache_bytes": limits.cache_bytes,
            "tensor_parallel": limits.tp_size,
            "peak_bytes": self.backend.peak_bytes(),
        }

    def anticipate(self, plan: Plan, reply: Message, tokens: list[int]) -> None:
        """Queue the idle work that follows a reply. It is planned off the caller's thread."""

        def queue() -> None:
            with suppress(UnavailableError):
                for job in self.planner.anticipate(plan, reply, tokens):
                    self.worker.submit(job)

        with suppress(RuntimeError):  # the interpreter is closing
            self._foresight.submit(queue)

    def prepare(self, ask: GenerationRequest) -> Prepared:
        """Slow for a long prompt, so it runs on neither the event loop nor the device thread."""
        model = self.model
        self._check_ids(list(ask.sampling.get("logit_bias", ())), "logit_bias")
        is_chat = isinstance(ask.prompt, Conversation)
        if not isinstance(ask.prompt, list) and not (
            is_chat and (ask.may_cut or self.planner.shifts)
        ):
            check_length(ask.prompt, model.tokenizer.count, self.limits.ctx)
        if isinstance(ask.prompt, Conversation):
            check_counts(ask.prompt)
            if not model.template:
                raise RequestError("this model has no chat template: serve it with --chat-template")
            return self._prepare_chat(ask, ask.prompt, model.template)
        if isinstance(ask.prompt, list):
            self._check_ids(ask.prompt, "prompt")
            return Prepared(self.planner.plan_text(ask.prompt, ask.tenant))
        prefix, tokens = model.tokenizer.vocabulary.prefix, model.tokenizer.encode(ask.prompt)
        tokens = tokens if tokens[:1] == prefix else prefix + tokens
        return Prepared(self.planner.plan_text(tokens, ask.tenant))

    def _prepare_chat(
        self, ask: GenerationRequest, conversation: Conversation, template: ChatTemplate
    ) -> Prepared:
        traits, policy = template.traits, ask.calls
        tools = {
            tool["function"]["name"]: tool["function"]["parameters"] for tool in conversation.tools
        }
        if unknown := sorted((policy.allowed or set()) - tools.keys()):
            raise RequestError(f"tool_choice: {unknown[0]} is not among the tools", "tool_choice")
        allowed = {
            name: tools[name] for name in tools if policy.allowed is None or name in policy.allowed
        }
        if policy.required and not allowed:
            raise RequestError(
                "tool_choice: a call is required, but there is no tool", "tool_choice"
            )

        thinking = ask.effort != "none" if ask.thinking is None and ask.effort else ask.thinking
        options = traits.options(self.thinking if thinking is None else thinking, ask.effort)
        options |= conversation.template_options
        messages = pair_results(conversation.messages)
        plan = self.planner.plan_chat(
            replace(conversation, messages=messages, template_options=options, tenant=ask.tenant),
            template,
            ask.max_tokens,
            ask.may_cut,
        )

        ending = b"".join(map(self.model.tokenizer.piece, plan.prompt.tokens[-12:])).rstrip()
        opener, closer = markers = traits.thinking or ("<think>", "</think>")
        dialect = (traits.dialect or Hermes()) if allowed else None
        syntax = Syntax(
            markers, ending.endswith(opener.encode()), dialect, allowed, policy.id_prefix
        )
        may_think = bool(traits.thinking) and not ending.endswith(closer.encode())
        may_think &= options.get("enable_thinking", "none" not in traits.efforts) is not False
        warnings = []
        if tools and not traits.dialect:
            warnings.append(
                "the chat template has no place for tools that twinkv can read, so they are"
                " described in the system text, in the Hermes dialect"
            )
        constraint = self.model.grammars.constraint(ask, syntax, may_think)
        return Prepared(plan, syntax, constraint, tuple(warnings), self._shown_as(plan))

    def _shown_as(self, plan: Plan) -> tuple[str, str]:
        assert plan.chat
        conversation = plan.chat.conversation
        said = (
            self.planner.scanner.split(m.text).visible
            for m in conversation.messages
            if m.role == "user"
        )
        title = " ".join(next(filter(None, said), "Untitled")[:_TITLE].split())
        return conversation_key(conversation, plan.chat.links).hex(), title

    def _check_ids(self, tokens: list[int], field: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.model.spec.vocab:
            raise RequestError(
                f"{field}: token ids run from 0 to {self.model.spec.vocab - 1}", field
            )
