"""The weights and the cache on the devices, and the programs that make up a step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from twinkv_common.model.sharding import Sharding
from twinkv_common.model.sizing import Limits
from twinkv_common.model.spec import ModelSpec

from . import cache, model, mtp
from .cache import KvPool, Live, Slots
from .kernels import Kernels
from .mesh import Mesh
from .weights import load_weights


class _Tentative(NamedTuple):
    """A step with drafts, until it is committed."""

    batch: model.Batch
    inputs: list[list[model.Recurrence]]  # for each group of layers
    hidden: jax.Array


class Graph:
    def __init__(self, files: list[Path], spec: ModelSpec, limits: Limits) -> None:
        self.mesh = Mesh(Sharding(spec, limits.tp_size))
        self.spec, self._limits = self.mesh.sharding.local, limits  # one rank's
        self._weights = load_weights(files, self.mesh, limits.dtype)
        self._head = self._weights._replace(layers=[])
        self.kernels = Kernels.choose(self.spec, limits)
        self.kernels.settle(self._weights)
        self._net, self._run = (self.spec, self.kernels), self.mesh.run
        depth = len(spec.recurrent_layers)
        size = next(n for n in (4, 3, 2, 1) if depth % n == 0)
        self._groups = [slice(first, first + size) for first in range(0, depth, size)]

    def reset(self, pages: int) -> None:
        self._tentative: _Tentative | None = None
        self._cache: cache.Cache = []  # free the old pool before making the new one
        sizes = pages, self._limits.lanes, self._limits.itemsize
        self._cache = self._run(cache.empty_cache, self.spec, *sizes)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Groups of one form share their programs, so meanwhile only one of each runs."""
        groups, layers = self._groups, self._weights.layers
        self._groups = list({repr(jax.tree.map(jax.typeof, layers[g])): g for g in groups}.values())
        yield
        jax.block_until_ready(self._cache)  # type: ignore[no-untyped-call]
        self._groups = groups

    @property
    def pools(self) -> list[KvPool]:
        return [layer for layer in self._cache if isinstance(layer, KvPool)]

    @property
    def live(self) -> list[Live]:
        return [layer for layer in self._cache if not isinstance(layer, KvPool)]

    def update(self, program: Callable[..., Sequence[KvPool | Live]], *arguments: Any) -> None:
        """Run a program that is donated the pools, or else the live states, and returns them."""
        layers = self._run(program, *arguments)
        pools, new = isinstance(layers[0], KvPool), iter(layers)
        self._cache = [
            next(new) if isinstance(old, KvPool) == pools else old for old in self._cache
        ]

    def forward(
        self, packed: np.ndarray, width: int, tentative: bool, sample: bool
    ) -> list[jax.Array]:
        """Logits for each row's last token, or if `tentative`, for all; then `commit` follows."""
        w, inputs = self._weights, []
        tokens, batch, x = self._run(model.begin, self.kernels, w.embedding, packed, width)
        hidden = x
        # On a CPU the dispatches of a lone token's step cost more than one long compile.
        whole = self.kernels.native and len(packed) * width == 1
        for group in [slice(0, len(w.layers))] if whole else self._groups:
            x, self._cache[group], recorded = self._run(
                model.run_layers,
                *self._net,
                tentative,
                w.layers[group],
                self._cache[group],
                x,
                batch,
            )
            inputs.append(recorded)
        if self.spec.mtp:
            self._cache[-2], hidden = self._run(
                mtp.follow, *self._net, self._head, *self._cache[-2:], tokens, x, batch
            )
        if tentative:
            self._tentative = _Tentative(batch, inputs, hidden)
        else:
            self._carry_on(hidden, batch)
        if not sample:
            return []
        if width > 1 and not tentative:
            x = self._run(model.last_hidden, x, batch.counts)
        logits = self._run(model.project, self.kernels, self.spec.norm_eps, w.norm, w.head, x)
        return list(map(self.mesh.first, logits))

    def commit(self, kept: list[int]) -> None:
        assert self._tentative
        (batch, inputs, hidden), self._tentative = self._tentative, None
        counts = np.zeros(len(batch.counts) // self.mesh.tp_size, np.int32)
        counts[: len(kept)] = kept
        batch = batch._replace(counts=self.mesh.deal("counts", counts))
        for group, recorded in zip(self._groups, inputs, strict=True):
            if at := [
                n for n in range(group.start, group.stop) if isinstance(self._cache[n], Slots)
            ]:
                layers, slots = [self._weights.layers[n] for n in at], [self._cache[n] for n in at]
                replayed = self._run(model.replay, *self._net, layers, slots, recorded, batch)
                for n, after in zip(at, replayed, strict=True):
                    self._cache[n] = after
        self._carry_on(hidden, batch)

    def guess(self, packed: np.ndarray) -> list[list[int]]:
        tokens, batch, _ = self._run(model.begin, self.kernels, self._head.embedding, packed, 1)
        self._cache[-2], guesses = self._run(
            mtp.guess, *self._net, self._limits.draft, self._head, *self._cache[-2:], tokens, batch
        )
        return list(self.mesh.first(guesses).tolist())

    def wait(self) -> None:
        """A failure must surface in the call that caused it, before its state is published."""
        jax.block_until_ready(self._cache[-2:])  # type: ignore[no-untyped-call]

    def _carry_on(self, hidden: jax.Array, batch: model.Batch) -> None:
        if self.spec.mtp:
            self._cache[-1] = self._run(mtp.carry_on, self._cache[-1], hidden, batch)
