"""The weights on the devices, and the order in which a forward pass runs its programs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import jax
import numpy as np

from twinkv_common.model.sizing import Limits, round_up
from twinkv_common.model.spec import ModelSpec

from .cache.pool import PAGE
from .cache.store import Cache
from .kernels import Kernels
from .layers import attention, decoder, mtp
from .layers.batch import Batch, BatchRow, Shape, pack_batch
from .layers.decoder import LayerGroup, Pending
from .mesh import Mesh
from .weights.loader import Weights

# On a CPU, dispatching each group is a large share of a pass with this few tokens. Such a pass runs
# all the layers as one program, at the price of a longer compile.
_MOST_TOKENS_IN_ONE_PROGRAM = 4


class Forward(NamedTuple):
    """A forward pass that has been queued."""

    shape: Shape
    batch: Batch
    hidden: jax.Array  # [B, T, width], from the last layer
    # The rest is what the pass has left for `commit`.
    pending: dict[int, Pending]  # by layer
    pending_mtp: jax.Array | None


class Model:
    """Queues the programs that read the weights. Only the device thread uses it."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, mesh: Mesh, kernels: Kernels, limits: Limits
    ) -> None:
        """The spec and the weights are one rank's."""
        self.mesh = mesh
        self.spec = spec
        self.weights = weights
        self.ends = weights.ends
        self.kernels = kernels
        self._draft_length = limits.draft
        self._table_pages = round_up(limits.ctx, self.kernels.block) // PAGE
        self._has_checkpoints = self.spec.checkpoint_bytes(limits.itemsize) > 0

        depth = len(self.spec.layers)
        size = next(size for size in (4, 3, 2, 1) if depth % size == 0)
        self._groups = [self._group(first, first + size) for first in range(0, depth, size)]
        self._all_layers = self._group(0, depth)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Run only one of the groups that share a program, which is enough to compile it."""
        groups = self._groups
        distinct = {}
        for group in groups:
            # Equal layers need different programs if their weights are packed differently.
            weight_types = jax.tree.map(jax.typeof, self.weights.layers[group.indices])
            distinct[group, repr(weight_types)] = group
        self._groups = list(distinct.values())
        try:
            yield
        finally:
            self._groups = groups

    def forward(
        self,
        cache: Cache,
        rows: Sequence[BatchRow],
        shape: Shape,
        *,
        last_tokens: jax.Array,
        tentative: bool,
    ) -> Forward:
        """Append the rows' tokens. The pass needs `commit` before its lanes go on."""
        tentative = tentative and self._has_checkpoints  # else both kinds are the same program
        x, batch = self._embed(rows, shape, last_tokens)
        pending = {}
        for group in self._groups_for(shape):
            x, cache.layers[group.indices], group_pending = self.mesh.run(
                decoder.run_layers,
                self.weights.layers[group.indices],
                cache.layers[group.indices],
                x,
                batch,
                group=group,
                kernels=self.kernels,
                tentative=tentative,
            )
            for index, layer_pending in enumerate(group_pending, group.indices.start):
                if layer_pending is not None:
                    pending[index] = layer_pending
        pending_mtp = None
        if self.spec.mtp:
            cache.mtp, pending_mtp = self.mesh.run(
                mtp.follow,
                self.ends,
                self.weights.mtp,
                cache.mtp,
                x,
                batch,
                spec=self.spec,
                kernels=self.kernels,
                tentative=tentative,
            )
        return Forward(shape, batch, hidden=x, pending=pending, pending_mtp=pending_mtp)

    def last_hidden(self, forward: Forward) -> jax.Array:
        """The hidden vector of each row's last token, as `[B, 1, width]`."""
        return self.mesh.run(decoder.last_hidden, forward.hidden, forward.batch)

    def write_logits(self, hidden: jax.Array, buffer: jax.Array) -> jax.Array:
        """Put the logits of `hidden [B, T, width]` in the first B rows of `buffer`."""
        return self.mesh.run(
            decoder.write_logits, self.ends, hidden, buffer, spec=self.spec, kernels=self.kernels
        )

    def commit(self, cache: Cache, forward: Forward, counts: Sequence[int]) -> None:
        """Keep so many tokens of each row, which must be all unless the pass was tentative."""
        if not forward.pending and forward.pending_mtp is None:
            return
        kept = np.zeros(forward.shape.rows, np.int32)
        kept[: len(counts)] = counts
        for group in self._groups:
            members = range(group.indices.start, group.indices.stop)
            indices = [index for index in members if index in forward.pending]
            if not indices:
                continue
            states = self.mesh.run(
                decoder.commit_layers,
                [cache.layers[index] for index in indices],
                [forward.pending[index] for index in indices],
                forward.batch,
                kept,
                kernels=self.kernels,
            )
            for index, state in zip(indices, states, strict=True):
                cache.layers[index] = state
        if forward.pending_mtp is not None:
            cache.mtp = self.mesh.run(
                mtp.commit, cache.mtp, forward.pending_mtp, forward.batch, kept
            )

    def draft(
        self, cache: Cache, rows: Sequence[BatchRow], shape: Shape, *, last_tokens: jax.Array
    ) -> list[list[int]]:
        """Wait for the MTP head's draft to follow each row's one token."""
        _, batch = self._embed(rows, shape, last_tokens)
        cache.mtp, drafts = self.mesh.run(
            mtp.draft,
            self.ends,
            self.weights.mtp,
            cache.mtp,
            batch,
            spec=self.spec,
            kernels=self.kernels,
            length=self._draft_length,
        )
        return list(self.mesh.first(drafts).tolist()[: len(rows)])

    def move_tokens(
        self, cache: Cache, *, source: np.ndarray, target: np.ndarray, shift: np.ndarray
    ) -> None:
        cache.layers = self.mesh.run(
            attention.move_tokens, cache.layers, source, target, shift, layers=self.spec.layers
        )

    def _embed(
        self, rows: Sequence[BatchRow], shape: Shape, last_tokens: jax.Array
    ) -> tuple[jax.Array, Batch]:
        return self.mesh.run(
            decoder.embed,
            self.ends.embedding,
            last_tokens,
            pack_batch(rows, shape, self._table_pages),
            spec=self.spec,
            kernels=self.kernels,
            shape=shape,
        )

    def _group(self, start: int, stop: int) -> LayerGroup:
        return LayerGroup(layers=self.spec.layers[start:stop], indices=slice(start, stop))

    def _groups_for(self, shape: Shape) -> list[LayerGroup]:
        if self.kernels.native and shape.rows * shape.tokens <= _MOST_TOKENS_IN_ONE_PROGRAM:
            return [self._all_layers]
        return self._groups
