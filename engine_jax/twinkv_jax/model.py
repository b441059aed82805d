"""The weights on the devices, and the order in which a forward pass runs its programs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import jax
import numpy as np

from twinkv_common.model.sizing import Limits
from twinkv_common.model.spec import ModelSpec

from .cache.pool import LayerState
from .cache.store import Cache
from .kernels import Kernels
from .layers import attention, decoder, mtp, whole_step
from .layers.batch import Batch, BatchRow, Shape, pack_batch
from .layers.groups import LayerGroup, cut_into_groups
from .layers.mixers import Pending, SharedKv
from .layers.per_layer_inputs import embed_layers
from .layers.sampler import SamplerState
from .mesh import Mesh, Program
from .weights.loader import Weights

# On a CPU, dispatching each group is a large share of a pass with this few tokens. Such a pass runs
# all the layers as one program, at the price of a longer compile.
_MOST_TOKENS_IN_ONE_PROGRAM = 4


class Part(NamedTuple):
    """One batch of a pass, before it is sent to the device."""

    rows: Sequence[BatchRow]
    shape: Shape
    tentative: bool


class Forward(NamedTuple):
    """One batch of a pass that has been queued."""

    shape: Shape
    batch: Batch
    output: jax.Array  # [B, T, ...]: the logits after `decode`, and else the last layer's output
    # These two are what the pass has left for `commit`.
    pending: dict[int, Pending]  # by layer
    pending_mtp: mtp.Followed | None
    proposed: jax.Array | None = None  # [T, B], the samples of `decode`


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
        self._draft_length = limits.head_draft
        self._has_checkpoints = self.spec.checkpoint_bytes(limits.itemsize) > 0

        self._groups = cut_into_groups(spec.layers)
        self._all_layers = LayerGroup.of(spec.layers, 0, len(spec.layers))

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Run only one of the groups that share a program, which is enough to compile it."""
        groups = self._groups
        borrowed = frozenset().union(*(group.borrowed for group in groups))
        distinct = {}
        for group in groups:
            # Equal layers need different programs if their weights are packed differently.
            weight_types = jax.tree.map(jax.typeof, self.weights.layers[group.indices])
            # A group must also run if a later one reads its KV.
            lent = borrowed.intersection(range(group.indices.start, group.indices.stop))
            distinct[group, repr(weight_types), lent] = group
        self._groups = list(distinct.values())
        try:
            yield
        finally:
            self._groups = groups

    def forward(self, cache: Cache, parts: Sequence[Part], last_tokens: jax.Array) -> list[Forward]:
        """Append the rows' tokens. Each batch needs `commit` before its lanes go on."""
        tentative = tuple(map(self._is_tentative, parts))
        embedded = [self._embed(part.rows, part.shape, last_tokens) for part in parts]
        hidden = [x for x, _ in embedded]
        batches = [batch for _, batch in embedded]
        pending: dict[int, list[Pending | None]] = {}
        layer_inputs = self._layer_inputs(hidden, batches)
        for group in self._groups_for(parts[0].shape):
            shared = {each: SharedKv(cache.layers[each], pending[each]) for each in group.borrowed}
            hidden, cache.layers[group.indices], group_pending = self.mesh.run(
                decoder.run_layers,
                self.weights.layers[group.indices],
                cache.layers[group.indices],
                hidden,
                batches,
                decoder.Context(layer_inputs[group.indices], shared),
                group=group,
                kernels=self.kernels,
                tentative=tentative,
            )
            pending.update(enumerate(group_pending, group.indices.start))
        return [
            Forward(
                shape=part.shape,
                batch=batches[index],
                output=hidden[index],
                pending=_present((layer, each[index]) for layer, each in pending.items()),
                pending_mtp=self._follow(cache, hidden[index], batches[index], tentative[index]),
            )
            for index, part in enumerate(parts)
        ]

    def decode(
        self, cache: Cache, part: Part, sampler_state: SamplerState, orders: np.ndarray
    ) -> Forward:
        """As `forward`, but in one program, which goes on to propose the samples."""
        (cache.layers, cache.mtp), outputs = self.mesh.run(
            whole_step.decode,
            self.weights,
            whole_step.States(cache.layers, cache.mtp),
            sampler_state,
            pack_batch(part.rows, part.shape),
            orders,
            spec=self.spec,
            kernels=self.kernels,
            shape=part.shape,
            tentative=self._is_tentative(part),
        )
        return Forward(
            shape=part.shape,
            batch=outputs.batch,
            output=outputs.logits,
            pending=_present(enumerate(outputs.pending)),
            pending_mtp=outputs.pending_mtp,
            proposed=outputs.proposed,
        )

    def last_hidden(self, forward: Forward) -> jax.Array:
        """The hidden vector of each row's last token, as `[B, 1, width]`."""
        return self.mesh.run(decoder.last_hidden, forward.output, forward.batch)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return self.mesh.run(
            decoder.logits, self.ends, hidden, spec=self.spec, kernels=self.kernels
        )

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
        for group in [self._all_layers] if forward.proposed is not None else self._groups:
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
                group=LayerGroup(tuple(self.spec.layers[index] for index in indices)),
                kernels=self.kernels,
            )
            for index, state in zip(indices, states, strict=True):
                cache.layers[index] = state
        if forward.pending_mtp is not None:
            cache.mtp = self.mesh.run(
                mtp.commit,
                cache.mtp,
                forward.pending_mtp,
                forward.batch,
                kept,
                spec=self.spec,
                kernels=self.kernels,
            )

    def draft(
        self, cache: Cache, rows: Sequence[BatchRow], shape: Shape, last_tokens: jax.Array
    ) -> jax.Array:
        """The MTP head's drafts `[B, length]`, to follow each row's one token."""
        _, batch = self._embed(rows, shape, last_tokens)
        return self._run_drafter(mtp.draft, cache, batch)

    def draft_ahead(
        self, cache: Cache, forward: Forward, samples: jax.Array, is_wanted: np.ndarray
    ) -> jax.Array:
        """The drafts to follow the last of each row's `samples [T, B]`, before those are read."""
        arrays = (forward.pending_mtp, forward.batch, samples, is_wanted)
        return self._run_drafter(mtp.draft_ahead, cache, *arrays)

    def move_tokens(
        self, cache: Cache, *, source: np.ndarray, target: np.ndarray, shift: np.ndarray
    ) -> None:
        cache.layers = self.mesh.run(
            attention.move_tokens, cache.layers, source, target, shift, layers=self.spec.layers
        )

    def _is_tentative(self, part: Part) -> bool:
        return part.tentative and self._has_checkpoints  # else both kinds are the same program

    def _follow(
        self, cache: Cache, hidden: jax.Array, batch: Batch, tentative: bool
    ) -> mtp.Followed | None:
        if not self.spec.mtp:
            return None
        cache.mtp, pending = self.mesh.run(
            mtp.follow,
            self.ends,
            self.weights.mtp,
            cache.mtp,
            hidden,
            batch,
            spec=self.spec,
            kernels=self.kernels,
            tentative=tentative,
        )
        return pending

    def _run_drafter(
        self, program: Program[tuple[LayerState, jax.Array]], cache: Cache, *arrays: object
    ) -> jax.Array:
        cache.mtp, drafts = self.mesh.run(
            program,
            self.ends,
            self.weights.mtp,
            cache.mtp,
            *arrays,
            spec=self.spec,
            kernels=self.kernels,
            length=self._draft_length,
        )
        return self.mesh.first(drafts)

    def _embed(
        self, rows: Sequence[BatchRow], shape: Shape, last_tokens: jax.Array
    ) -> tuple[jax.Array, Batch]:
        return self.mesh.run(
            decoder.embed,
            self.ends.embedding,
            last_tokens,
            pack_batch(rows, shape),
            spec=self.spec,
            kernels=self.kernels,
            shape=shape,
        )

    def _layer_inputs(self, embedded: list[jax.Array], batches: list[Batch]) -> list[jax.Array]:
        if not self.spec.layer_embeddings:
            return []
        return self.mesh.run(
            embed_layers,
            self.ends.outer,
            embedded,
            batches,
            spec=self.spec.layer_embeddings,
            kernels=self.kernels,
        )

    def _groups_for(self, shape: Shape) -> list[LayerGroup]:
        if self.kernels.native and shape.rows * shape.tokens <= _MOST_TOKENS_IN_ONE_PROGRAM:
            return [self._all_layers]
        return self._groups


def _present(pending: Iterable[tuple[int, Pending | None]]) -> dict[int, Pending]:
    return {layer: each for layer, each in pending if each is not None}
