"""The steps that are compiled, and the least that each must move."""

import math
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

from twinkv_common.engine import FROM_HEAD, Row, Sampling
from twinkv_common.model.default_lanes import default_lanes
from twinkv_common.model.sharding import Sharding
from twinkv_common.model.sizing import Device, Limits, resident_bytes, size_for
from twinkv_common.model.spec import ModelSpec
from twinkv_common.model.support import Kind
from twinkv_jax.dry_run import Call, DryEngine
from twinkv_jax.kernels import Kernels
from twinkv_jax.kernels.cuda.trials import KERNELS
from twinkv_jax.workspace import workspace_bytes

from .load import Load
from .target import MEMORY_BYTES, devices

LANES = 32
SAMPLING = Sampling(temperature=1.0, top_k=20, top_p=0.95)  # the family's usual settings
DEVICE = Device(kind="cuda", name="H100", free_bytes=int(0.9 * MEMORY_BYTES), asynchronous=True)


class Step(NamedTuple):
    kind: Literal["decode", "verify", "prefill"]
    rows: int
    context: int

    @property
    def name(self) -> str:
        return f"{self.kind} {self.rows} x {self.context // 1000}k"


KINDS = ("decode", "verify", "prefill")
STEPS = (
    Step("decode", rows=1, context=8192),
    Step("decode", rows=1, context=100_000),
    Step("decode", rows=32, context=8192),
    Step("verify", rows=1, context=8192),
    Step("verify", rows=1, context=100_000),
    Step("verify", rows=32, context=8192),
    Step("prefill", rows=1, context=8192),
)


class Recorded(NamedTuple):
    calls: list[Call]
    host_waits: int  # between programs


class AbstractEngine:
    """A model, sized as `twinkv serve` would size it on so many H100s. Counts are for one card."""

    def __init__(self, spec: ModelSpec, cards: int, hopper: bool) -> None:
        self.spec = spec
        self._cards = cards
        self._local = Sharding(spec, cards).local
        self.limits = self._limits(LANES, workspace=0)
        kernels = Kernels.plain_gpu(self.limits)
        if hopper:
            kernels = kernels.with_hopper(frozenset(KERNELS), spec)
        self.workspace_bytes = workspace_bytes(self.spec, self.limits, kernels, devices())
        self.limits = self._limits(LANES, self.workspace_bytes)
        limits_with = partial(self._limits, workspace=self.workspace_bytes)
        self.default_limits = limits_with(default_lanes(DEVICE, limits_with))
        # The steps are counted at their own lengths, even if the cache cannot hold them.
        unlimited = replace(self.limits, ctx=spec.max_positions)
        self._engine = DryEngine(self.spec, unlimited, kernels, devices())

    def record(self, step: Step) -> Recorded:
        """The second of two such steps. The first allocates buffers, and waits for its drafts."""
        self._engine.start(step.rows, step.context, SAMPLING)
        mesh = self._engine.mesh
        for _ in range(2):
            mesh.forget()
            self._engine.step(self._rows(step))
        return Recorded(mesh.calls, len(mesh.waits))

    def _limits(self, lanes: int, workspace: int) -> Limits:
        device = DEVICE.reserving(workspace)
        return size_for(self.spec, device, lanes, speculate="auto", tp_size=self._cards)

    def _rows(self, step: Step) -> list[Row]:
        lanes = range(step.rows)
        if step.kind == "decode":
            return [Row(lane, (), sample=True, chained=True) for lane in lanes]
        if step.kind == "prefill":
            return [Row(0, [0] * self.limits.chunk, sample=True)]
        draft = [FROM_HEAD if self.spec.mtp else 0] * self.limits.head_draft
        return [Row(lane, [0, *draft], sample=True, drafted=len(draft)) for lane in lanes]

    @property
    def resident_bytes(self) -> int:
        """The weights, the lanes and the default cache."""
        return resident_bytes(self.spec, self.default_limits)

    def tokens(self, step: Step) -> int:
        """In each row."""
        return {"decode": 1, "verify": 1 + self.limits.head_draft, "prefill": self.limits.chunk}[
            step.kind
        ]

    def load(self, step: Step, program: str) -> Load:
        tokens = 1 if program.startswith("draft") else self.tokens(step)
        experts = self._experts_chosen(step.rows * tokens)
        return Load(rows=step.rows, context=step.context, experts=experts)

    def least_bytes(self, step: Step) -> int:
        """The weights that are needed, the live KV and the windows once, and recurrences twice."""
        spec = self._local
        itemsize = self.limits.itemsize
        tokens = step.rows * self.tokens(step)
        output = self._weight_bytes("embed_tokens." if spec.tied else "lm_head.", tokens)
        least = self._weight_bytes("layers.", tokens) + output
        tokens_cached = step.rows * step.context
        layers_kv = replace(spec, mtp=False).token_bytes(itemsize)
        least += tokens_cached * layers_kv
        least += step.rows * (spec.checkpoint_bytes(itemsize) + self._rewritten_bytes())
        if step.kind == "verify" and spec.mtp:  # each drafted token takes a pass through the head
            head_kv = tokens_cached * (spec.token_bytes(itemsize) - layers_kv)
            head = self._weight_bytes("mtp.", step.rows) + head_kv + output
            least += self.limits.head_draft * head
        return int(least)

    def flops(self, step: Step) -> int:
        """Of the layers' matrices alone."""
        weights = sum(self._weights_read("layers.", tokens=1).values())
        return int(2 * weights * step.rows * self.tokens(step))

    def _rewritten_bytes(self) -> int:
        """A step writes all of a lane's recurrent state, but only its own tokens of a window."""
        return sum(
            state.nbytes(self.limits.itemsize)
            for layer in self._local.layers
            if layer.mixer.kind is Kind.GATED_DELTA
            for state in layer.states.values()
        )

    def _weight_bytes(self, prefix: str, tokens: int) -> float:
        itemsize = self.limits.itemsize
        total = 0.0
        for name, count in self._weights_read(prefix, tokens).items():
            packing = self._local.packings.get(name)
            inputs = self._local.weights[name].shape[-1]
            total += count * (packing.bytes_per_weight(itemsize, inputs) if packing else itemsize)
        return total

    def _weights_read(self, prefix: str, tokens: int) -> dict[str, float]:
        counts: dict[str, float] = {}
        for name, weight in self._local.weights.items():
            if name.startswith(prefix) and weight.role != "indices":
                counts[name] = math.prod(weight.shape)
                if weight.role == "matrix" and len(weight.shape) == 3:  # a stack of experts
                    counts[name] *= self._experts_chosen(tokens) / weight.shape[0]
        return counts

    def _experts_chosen(self, tokens: int) -> float:
        experts = self.spec.layers[0].experts
        if not experts:
            return 0
        return experts.count * (1 - (1 - experts.active / experts.count) ** tokens)
