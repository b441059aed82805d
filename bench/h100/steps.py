"""The steps that are compiled, and the least that each must move."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from twinkv_common.engine import Row, Sampling
from twinkv_common.model.layers import Experts
from twinkv_common.model.sharding import Sharding
from twinkv_common.model.sizing import Device, Limits, size_for
from twinkv_common.model.spec import ModelSpec
from twinkv_jax.cache.pages import Allocation, pages_for
from twinkv_jax.cache.pool import PAGE
from twinkv_jax.cache.store import Cache
from twinkv_jax.kernels import Kernels
from twinkv_jax.kernels.cuda.trials import KERNELS
from twinkv_jax.model import Model
from twinkv_jax.step import Stepper

from .load import Load
from .recording import Call, RecordingMesh, abstract_weights
from .target import MEMORY_BYTES

_LANES = 32
_SAMPLING = Sampling(temperature=1.0, top_k=20, top_p=0.95)  # the family's usual settings
_DEVICE = Device(kind="cuda", name="H100", free_bytes=int(0.9 * MEMORY_BYTES), asynchronous=True)


class Step(NamedTuple):
    kind: Literal["decode", "verify", "prefill"]
    rows: int
    context: int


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
    """A model with its MTP head, sized as `twinkv serve` would size it on an H100."""

    def __init__(self, spec: ModelSpec, hopper: bool) -> None:
        self.spec = replace(spec, mtp=True)
        self.limits: Limits = size_for(self.spec, _DEVICE, _LANES, speculate="auto")
        self.kernels = Kernels.plain_gpu(self.limits)
        if hopper:
            self.kernels = self.kernels.with_hopper(frozenset(KERNELS))._replace(whole_steps=True)
        self._mesh = RecordingMesh()
        weights = abstract_weights(self.spec)
        model = Model(self.spec, weights, self._mesh, self.kernels, self.limits)
        pages = self.limits.cache_tokens // PAGE
        cache = Cache(Sharding(self.spec, 1), self._mesh, self.limits, pages)
        cache.reset()
        self._stepper = Stepper(model, cache, self.limits, spec.vocab)

    @property
    def spare_bytes(self) -> int:
        """What sizing leaves for temporaries."""
        itemsize = self.limits.itemsize
        fixed = self.spec.weight_bytes(itemsize) + _LANES * self.spec.checkpoint_bytes(itemsize)
        return _DEVICE.free_bytes - fixed - self.limits.cache_bytes

    def record(self, step: Step) -> Recorded:
        self._run(step)  # the first time also allocates buffers
        return self._run(step)

    def _run(self, step: Step) -> Recorded:
        stepper = self._stepper
        lanes = range(step.rows)
        for lane in lanes:
            pages = np.arange(pages_for(step.context + self.tokens(step)), dtype=np.int32)
            stepper.start(lane, Allocation(pages, step.context), _SAMPLING, [], [])
        self._mesh.forget()
        if step.kind == "decode":
            rows = [Row(lane, (), sample=True, chained=True) for lane in lanes]
        elif step.kind == "verify":
            drafts = stepper.draft(dict.fromkeys(lanes, 0))
            rows = [
                Row(lane, [0, *drafts[lane]], sample=True, drafted=self.limits.draft)
                for lane in lanes
            ]
        else:
            rows = [Row(0, [0] * self.limits.chunk, sample=True)]
        stepper.launch(rows)
        stepper.sample({}, frozenset())
        stepper.result()
        if step.kind == "verify":
            stepper.commit(dict.fromkeys(lanes, 2))
        return Recorded(self._mesh.calls, len(self._mesh.waits))

    def tokens(self, step: Step) -> int:
        """In each row."""
        return {"decode": 1, "verify": 1 + self.limits.draft, "prefill": self.limits.chunk}[
            step.kind
        ]

    def load(self, step: Step) -> Load:
        experts = self._experts_chosen(step.rows * self.tokens(step))
        return Load(rows=step.rows, context=step.context, experts=experts)

    def least_bytes(self, step: Step) -> int:
        """The weights that are needed and the live KV once, and each lane's state in and out."""
        itemsize = self.limits.itemsize
        tokens = step.rows * self.tokens(step)
        output = self._weight_bytes("lm_head.", tokens)
        least = self._weight_bytes("layers.", tokens) + output
        least += step.rows * step.context * self.spec.token_bytes(itemsize)
        least += step.rows * 2 * self.spec.checkpoint_bytes(itemsize)
        if step.kind == "verify":  # each drafted token takes a pass through the head
            least += self.limits.draft * (self._weight_bytes("mtp.", step.rows) + output)
        return int(least)

    def flops(self, step: Step) -> int:
        """Of the layers' matrices alone."""
        weights = sum(self._weights_read("layers.", tokens=1).values())
        return int(2 * weights * step.rows * self.tokens(step))

    def _weight_bytes(self, prefix: str, tokens: int) -> float:
        itemsize = self.limits.itemsize
        total = 0.0
        for name, count in self._weights_read(prefix, tokens).items():
            packing = self.spec.packings.get(name)
            inputs = self.spec.weights[name].shape[-1]
            total += count * (packing.bytes_per_weight(itemsize, inputs) if packing else itemsize)
        return total

    def _weights_read(self, prefix: str, tokens: int) -> dict[str, float]:
        counts: dict[str, float] = {}
        for name, weight in self.spec.weights.items():
            if name.startswith(prefix):
                counts[name] = math.prod(weight.shape)
                if ".switch_mlp." in name:
                    counts[name] *= self._experts_chosen(tokens) / weight.shape[0]
        return counts

    def _experts_chosen(self, tokens: int) -> float:
        experts = self.spec.layers[0].feed_forward
        if not isinstance(experts, Experts):
            return 0
        return experts.count * (1 - (1 - experts.active / experts.count) ** tokens)
