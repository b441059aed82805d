"""Pools a step's tokens into compressed rows, from whichever phase of a group each lane is at."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from twinkv_common.model.layers import Compressor
from twinkv_common.model.rope import Rope

from ..cache.compressed_rows import CompressedRows, slices_of
from ..cache.pool import LayerState, read_lanes, to_bits, write_lanes
from ..kernels import Kernels
from ..kernels.xla.attention import UNSEEN
from ..weights.packed import Tensors
from .batch import Batch
from .linear import linear
from .norm import apply_norm
from .rope import Rotation

# A *term* is a value and its gate, or a mean and its mass: `[2, channels]`, as the states hold it.
_VALUE, _GATE = range(2)


class Pending(NamedTuple):
    """What `commit` needs to advance a lane over any number of a step's tokens."""

    terms: Array  # [B, T, 2, channels], one for each token
    rows: Array  # [B, S, dim], as bits: the lane's last row, and those that the step may close


def project(spec: Compressor, kernels: Kernels, weights: Tensors, x: Array) -> Array:
    """The values and then the gates, side by side."""
    products = [linear(kernels, weights, f"{spec.name}.{each}_proj", x) for each in ("kv", "gate")]
    return jnp.concatenate(products, -1)


def compress(
    spec: Compressor,
    rope: Rope,
    weights: Tensors,
    state: LayerState,
    projected: Array,
    batch: Batch,
) -> Pending:
    """Compute the rows that a batch closes. This changes no state."""
    values, gates = jnp.split(projected, 2, -1)
    gates += weights[f"{spec.name}.position_bias"][batch.positions % spec.rate]
    terms = jnp.stack([values, gates], -2)

    most_closed = -(-terms.shape[1] // spec.rate)
    groups = _pool_groups(spec, state, terms, batch)
    indices = batch.starts[:, None] // spec.rate + jnp.arange(most_closed)
    closed = groups[:, :most_closed]
    if spec.overlap:
        earlier = _first_halves(spec, state, groups, batch)[:, :most_closed]
        closed = _pool(jnp.stack([_only(indices > 0, earlier), closed[..., spec.dim :]], -3))

    normed = apply_norm(spec.norm, weights, closed[..., _VALUE, :])
    rotated = Rotation.at(rope, indices * spec.rate).rotate(normed[:, :, None])[:, :, 0]
    last_row = read_lanes(state[spec.state_name("last_row")], batch.lanes)
    return Pending(terms, jnp.concatenate([last_row[:, None], to_bits(rotated, last_row)], 1))


def write_slices(spec: Compressor, state: LayerState, pending: Pending, batch: Batch) -> LayerState:
    """Nothing of this is left to commit, since slices past the end of a sequence are never read."""
    name = spec.state_name("slices")
    pool = state[name]
    slices = slices_of(pending.rows, spec.rate, spec.slice_dim)
    offsets = batch.starts[:, None] % spec.rate + jnp.arange(batch.tokens.shape[1])
    own = jnp.take_along_axis(slices, offsets[..., None], axis=1, mode="clip")
    return state | {name: pool.at[batch.slots(len(pool))].set(own, mode="drop")}


def rows_of(spec: Compressor, state: LayerState, pending: Pending, batch: Batch) -> CompressedRows:
    """`state` is what `write_slices` gave."""
    return CompressedRows(
        pool=state[spec.state_name("slices")],
        table=batch.table,
        counts=batch.ends // spec.rate,
        last=_pick(pending.rows, _closed_groups(spec, batch)),
        rate=spec.rate,
    )


def commit(spec: Compressor, state: LayerState, pending: Pending, batch: Batch) -> LayerState:
    """Advance each lane over the batch's real tokens."""
    groups = _pool_groups(spec, state, pending.terms, batch)
    closed = _closed_groups(spec, batch)
    is_open = batch.ends % spec.rate > 0
    advanced = {
        "last_row": _pick(pending.rows, closed),
        "open_group": jnp.where(is_open[:, None, None], _pick(groups, closed), 0),
    }
    if spec.overlap:
        advanced["last_group"] = _pick(_first_halves(spec, state, groups, batch), closed)
    state = dict(state)
    for name, lanes in advanced.items():
        key = spec.state_name(name)
        state[key] = write_lanes(state[key], batch.lanes, lanes)
    return state


def _pool_groups(spec: Compressor, state: LayerState, terms: Array, batch: Batch) -> Array:
    """`[B, groups, 2, channels]`: each group that a row can touch, from the one that was open."""
    count = terms.shape[1]
    group_count = 1 + -(-(count - 1) // spec.rate)
    phases = batch.starts[:, None] % spec.rate
    # These count from the step's first token, so the open group's start is negative.
    starts = jnp.arange(group_count) * spec.rate - phases
    ends = jnp.minimum(starts + spec.rate, batch.counts[:, None])
    members = jnp.maximum(starts, 0)[..., None] + jnp.arange(min(spec.rate, count))
    own = _only(members < ends[..., None], _pick(terms, members))

    open_group = read_lanes(state[spec.state_name("open_group")], batch.lanes)
    earlier = _only(starts < 0, open_group[:, None])
    return _pool(jnp.concatenate([earlier[:, :, None], own], 2))


def _first_halves(spec: Compressor, state: LayerState, groups: Array, batch: Batch) -> Array:
    """The first half of the lane's last closed group, and then those of `groups`."""
    last_group = read_lanes(state[spec.state_name("last_group")], batch.lanes)
    return jnp.concatenate([last_group[:, None], groups[..., : spec.dim]], 1)


def _closed_groups(spec: Compressor, batch: Batch) -> Array:
    """`[B]`: how many groups each row closes."""
    return batch.ends // spec.rate - batch.starts // spec.rate


def _pool(terms: Array) -> Array:
    """One term for `terms [..., count, 2, channels]`."""
    values, gates = terms[..., _VALUE, :], terms[..., _GATE, :]
    peak = gates.max(-2)
    shares = jnp.exp(gates - peak[..., None, :])
    total = shares.sum(-2)
    return jnp.stack([(shares * values).sum(-2) / total, peak + jnp.log(total)], -2)


def _only(is_present: Array, terms: Array) -> Array:
    """The terms, of which those that are not present weigh nothing."""
    return jnp.where(is_present[..., None, None], terms, jnp.array([[0], [UNSEEN]]))


def _pick(array: Array, indices: Array) -> Array:
    """Each batch row's own `indices` into the second axis."""
    picked: Array = jax.vmap(lambda row, chosen: row.at[chosen].get(mode="clip"))(array, indices)
    return picked
