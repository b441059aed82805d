"""Pools groups of tokens into compressed rows, for all the sequences of a `RowGroup` at once."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from twinkv_common.model import layers as declared
from twinkv_common.model.tensors import StateKey

from ..cache.compressed_rows import CompressedRows
from ..cache.state import StackedStates, Tensors
from ..weights.modules import Weights
from .mixer import RowGroup, Segment
from .rope import Rotary

_NO_MASS = -1e30  # It is finite, so that a group with no tokens has a finite mean.


class _Pooled(NamedTuple):
    """Groups, or tokens with their values and gates. Each is `[sequences, groups, channels]`."""

    mean: mx.array
    mass: mx.array

    @staticmethod
    def of_state(state: mx.array) -> "_Pooled":
        return _Pooled(*mx.split(state, 2, axis=1))

    def followed_by(self, later: "_Pooled") -> "_Pooled":
        return _Pooled(
            mean=mx.concatenate([self.mean, later.mean], axis=1),
            mass=mx.concatenate([self.mass, later.mass], axis=1),
        )

    def part(self, groups: slice, channels: slice = slice(None)) -> "_Pooled":
        return _Pooled(*(each[:, groups, channels] for each in self))

    def state_at(self, index: mx.array) -> mx.array:
        """One group of each sequence, as `[sequences, 2, channels]`."""
        return mx.concatenate([_one_of_each(each, index) for each in self], axis=1)


class _Phases:
    """How each sequence's new tokens fall into groups. Its group 0 is the one that was open.

    The host knows all of this, so the layers share it and the graph gets no nodes for it.
    """

    def __init__(self, rate: int, positions: Sequence[int], counts: Sequence[int]) -> None:
        self._rate = rate
        self._earlier_groups, self._phases = np.divmod(np.array(positions)[:, None, None], rate)
        self._counts = np.array(counts)[:, None, None]
        self._longest = max(counts)
        self._closed = (self._phases + self._counts) // rate
        self._groups = int((self._phases + self._counts - 1).max()) // rate + 1
        self.most_closed = int(self._closed.max())

    @cached_property
    def has_open_group(self) -> mx.array:
        return mx.array((self._phases > 0).tolist())

    @cached_property
    def closed(self) -> mx.array:
        """How many groups each sequence closes."""
        return _indices(self._closed)

    @cached_property
    def last_group(self) -> mx.array:
        """The group that each sequence leaves open, or any if it leaves none."""
        return _indices(np.minimum(self._closed, self._groups - 1))

    @cached_property
    def token_phases(self) -> mx.array:
        return _indices((self._phases[:, 0] + np.arange(self._longest)) % self._rate)

    @cached_property
    def row_positions(self) -> mx.array:
        groups = self._earlier_groups + np.arange(self.most_closed)
        return _indices(groups.ravel() * self._rate)

    @cached_property
    def token_slices(self) -> mx.array:
        """Each token's slice, among those of every sequence's last row and new rows."""
        per_sequence = (1 + self.most_closed) * self._rate
        firsts = np.arange(len(self._phases)) * per_sequence + self._phases.ravel()
        return _indices((firsts[:, None] + np.arange(self._longest)).reshape(1, 1, -1))

    @cached_property
    def members(self) -> tuple[mx.array, mx.array]:
        """Each group's places in its sequence's open group and tokens, and which are real.

        The first is `[sequences, groups * size, 1]`, and the second `[sequences, groups, size, 1]`.
        """
        starts = np.arange(self._groups)[:, None] * self._rate - self._phases + 1
        stops = np.minimum(starts + self._rate, self._counts + 1)
        places = np.maximum(starts, 0) + np.arange(min(self._rate, self._longest + 1))
        in_bounds = np.minimum(places, self._longest).reshape(len(places), -1, 1)
        return _indices(in_bounds), mx.array((places < stops)[..., None])


class Compressor:
    """Its tensors have their declared shapes after an axis of sequences, with two differences.

    An open group with no tokens holds anything finite, and a missing last group has no mass. The
    last row is `[sequences, 1, dim]`.
    """

    def __init__(
        self, spec: declared.Compressor, weights: Weights, layer: int, rotary: Rotary
    ) -> None:
        self._spec = spec
        self._rotary = rotary
        slices = spec.states[spec.state_name("slices")]
        self.rows = CompressedRows(spec, StateKey(layer, slices.export))
        self.last_row_key = StateKey(layer, spec.state_name("last_row"))
        self._open_group_key = StateKey(layer, spec.state_name("open_group"))
        self._last_group_key = StateKey(layer, spec.state_name("last_group"))
        self._norm = weights.norm(spec.norm)
        own = weights.under(spec.name)
        self._kv_proj = own.linear("kv_proj")
        self._gate_proj = own.linear("gate_proj")
        self._position_bias = own.tensor("position_bias")

    def __call__(
        self, x: mx.array, groups: dict[RowGroup, list[Segment]]
    ) -> dict[RowGroup, Tensors]:
        """Write each token's slice. The result is each group's state after all of its tokens."""
        values = self._kv_proj(x).astype(mx.float32)
        gates = self._gate_proj(x)
        return {
            group: self._compress(group, segments, group.part_of(values), group.part_of(gates))
            for group, segments in groups.items()
        }

    def from_declared(self, name: str, tensor: mx.array, length: int) -> mx.array:
        if name == self.last_row_key.name:
            return tensor[None, None]
        if name == self._last_group_key.name and length < self._spec.rate:
            tensor = tensor + mx.array([[0], [_NO_MASS]])
        return tensor[None]

    def to_declared(self, name: str, tensor: mx.array, length: int) -> mx.array:
        if name == self.last_row_key.name:
            return tensor[0, 0]
        is_empty = length < self._spec.rate
        if name == self._open_group_key.name:
            is_empty = length % self._spec.rate == 0
        return mx.zeros_like(tensor[0]) if is_empty else tensor[0]

    def _compress(
        self, group: RowGroup, segments: Sequence[Segment], values: mx.array, gates: mx.array
    ) -> Tensors:
        rate = self._spec.rate
        whole = group.count
        before = group.state
        positions = [segment.position for segment in segments]
        phases = group.shared(
            (_Phases, rate), lambda: _Phases(rate, positions, [whole] * len(positions))
        )
        tokens = _Pooled(values, gates + self._position_bias[phases.token_phases])
        open_group = _Pooled.of_state(before[self._open_group_key])
        joined = open_group.followed_by(tokens)
        if whole == 1:
            pooled = _Pooled(*_with_token(*open_group, phases.has_open_group, *tokens))
        else:
            pooled = _pool(joined, phases)
        rows, after = self._close(before, pooled, phases)

        def state_after(counts: Sequence[int]) -> Tensors:
            if min(counts) == whole:
                return after
            kept = _Phases(rate, positions, counts)
            _, state = self._close(before, _pool(joined, kept), kept)
            return state

        group.updates.append(state_after)
        slices = mx.take(self.rows.to_slices(rows), phases.token_slices, axis=0)
        for segment, own in zip(segments, mx.split(slices, group.rows, axis=2), strict=True):
            segment.kv.write(self.rows.key, segment.position, own)
        return after

    def _close(
        self, before: StackedStates, pooled: _Pooled, phases: _Phases
    ) -> tuple[mx.array, Tensors]:
        """Each sequence's last row and new rows, and the next state.

        A sequence that closes fewer groups than another gets rows that nothing reads.
        """
        spec = self._spec
        state = {self._open_group_key: pooled.state_at(phases.last_group)}
        rows = before[self.last_row_key]
        if spec.overlap:
            state[self._last_group_key] = before[self._last_group_key]
        if phases.most_closed:
            closed = slice(phases.most_closed)
            own = pooled.part(closed, slice(spec.channels - spec.dim, None))
            means = own.mean
            if spec.overlap:
                earlier = _Pooled.of_state(state[self._last_group_key])
                first_halves = earlier.followed_by(pooled.part(closed, slice(spec.dim)))
                means = _joint_mean(*first_halves.part(closed), *own)
                state[self._last_group_key] = first_halves.state_at(phases.closed)
            new = self._rotary.rotate(
                self._norm(means).reshape(-1, 1, 1, spec.dim), phases.row_positions
            )
            rows = mx.concatenate([rows, new.astype(rows.dtype).reshape(means.shape)], axis=1)
        state[self.last_row_key] = _one_of_each(rows, phases.closed)
        return rows, state


def _indices(array: np.ndarray) -> mx.array:
    return mx.array(array.astype(np.int32))


def _one_of_each(array: mx.array, index: mx.array) -> mx.array:
    """This is a gather, because a slice would keep a whole chunk alive in a checkpoint."""
    if array.shape[1] == 1:
        return array
    return mx.take_along_axis(array, index, axis=1)


def _pool(tokens: _Pooled, phases: _Phases) -> _Pooled:
    places, is_real = phases.members
    values, gates = (
        mx.take_along_axis(each, places, axis=1).reshape(*is_real.shape[:3], -1) for each in tokens
    )
    gates = mx.where(is_real, gates, _NO_MASS)
    best = gates.max(axis=2)
    shares = mx.exp(gates - best[:, :, None])
    total = shares.sum(axis=2)
    return _Pooled((shares * values).sum(axis=2) / total, best + mx.log(total))


@partial(mx.compile, shapeless=True)
def _joint_mean(
    mean: mx.array, mass: mx.array, other_mean: mx.array, other_mass: mx.array
) -> mx.array:
    return mx.sigmoid(mass - other_mass) * mean + mx.sigmoid(other_mass - mass) * other_mean


@partial(mx.compile, shapeless=True)
def _with_token(
    mean: mx.array, mass: mx.array, is_open: mx.array, value: mx.array, gate: mx.array
) -> tuple[mx.array, mx.array]:
    """What `_pool` gives for one token, in one kernel."""
    mass = mx.where(is_open, mass, _NO_MASS)
    return _joint_mean(mean, mass, value, gate), mx.logaddexp(mass, gate)
