"""Linear attention by the gated delta rule. Each lane keeps a matrix and a few recent inputs."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from twinkv_common.model.layers import GatedDelta

from ..cache.pool import LayerState, from_bits, read_lanes, to_bits, write_lanes
from ..kernels import Kernels
from ..kernels.xla.delta import DeltaInputs
from ..weights.packed import Tensors
from .batch import Batch
from .linear import linear
from .norm import apply_norm


class Pending(NamedTuple):
    """All that it takes to advance the state over a step's tokens."""

    conv_inputs: Array  # [B, kernel - 1 + T, conv_width]: the lane's and then the step's, as bits
    rule_inputs: DeltaInputs


class Projected(NamedTuple):
    """Each token's products with the weights, as `[..., channels]`."""

    qkv: Array
    z: Array  # gates the output
    a: Array  # sets how fast the state decays
    b: Array  # sets how strongly a token is written


def project(spec: GatedDelta, kernels: Kernels, weights: Tensors, x: Array) -> Projected:
    def product(name: str) -> Array:
        return linear(kernels, weights, f"{spec.name}.in_proj_{name}", x)

    return Projected(qkv=product("qkv"), z=product("z"), a=product("a"), b=product("b"))


def mix(
    spec: GatedDelta,
    kernels: Kernels,
    weights: Tensors,
    state: LayerState,
    projected: Projected,
    batch: Batch,
    *,
    tentative: bool,
) -> tuple[Array, LayerState, Pending | None]:
    """The input of `project_output`, the state, and what a tentative pass leaves for `commit`."""
    # They are rounded before use, so that a result does not depend on where chunks end.
    new_inputs = to_bits(projected.qkv, state["conv_inputs"])
    conv_inputs = jnp.concatenate([read_lanes(state["conv_inputs"], batch.lanes), new_inputs], 1)
    q, k, v = _split_heads(spec, _convolve(conv_inputs, weights[f"{spec.name}.conv1d.weight"]))
    time_step = jax.nn.softplus(projected.a + weights[f"{spec.name}.dt_bias"])
    rule_inputs = DeltaInputs(
        q=q * spec.key_dim**-0.5,
        k=k,
        v=v,
        log_decay=-jnp.exp(weights[f"{spec.name}.A_log"]) * time_step,
        beta=jax.nn.sigmoid(projected.b),
    )
    pending = Pending(conv_inputs, rule_inputs)
    recalled, advanced = _advance(kernels, state, pending, batch)
    gate = jax.nn.silu(projected.z)
    mixed = apply_norm(spec.norm, weights, recalled).reshape(gate.shape) * gate
    if tentative:
        return mixed, state, pending
    return mixed, advanced, None


def project_output(spec: GatedDelta, kernels: Kernels, weights: Tensors, mixed: Array) -> Array:
    return linear(kernels, weights, f"{spec.name}.out_proj", mixed)


def commit(kernels: Kernels, state: LayerState, pending: Pending, batch: Batch) -> LayerState:
    _, state = _advance(kernels, state, pending, batch)
    return state


def _advance(
    kernels: Kernels, state: LayerState, pending: Pending, batch: Batch
) -> tuple[Array, LayerState]:
    """The rule's outputs, and the state after each row's real tokens."""
    is_real = batch.is_real[..., None]
    inputs = pending.rule_inputs._replace(
        log_decay=jnp.where(is_real, pending.rule_inputs.log_decay, 0),
        beta=jnp.where(is_real, pending.rule_inputs.beta, 0),
    )
    outputs, matrix = kernels.delta_rule(inputs, state["matrix"], batch.lanes)
    slice_row = partial(lax.dynamic_slice_in_dim, slice_size=state["conv_inputs"].shape[1])
    latest = jax.vmap(slice_row)(pending.conv_inputs, batch.counts)
    conv_inputs = write_lanes(state["conv_inputs"], batch.lanes, latest)
    return outputs, {"matrix": matrix, "conv_inputs": conv_inputs}


def _convolve(inputs: Array, weight: Array) -> Array:
    """A causal convolution of each channel by itself, and then SiLU."""
    kernel = weight.shape[-1]
    count = inputs.shape[1] - (kernel - 1)
    terms = (from_bits(inputs[:, tap : tap + count]) * weight[:, 0, tap] for tap in range(kernel))
    return jax.nn.silu(sum(terms))


def _split_heads(spec: GatedDelta, channels: Array) -> tuple[Array, Array, Array]:
    """Queries and keys of unit length, and values, with one of each for each value head."""
    rows, count, _ = channels.shape
    key_width = spec.key_heads * spec.key_dim
    q, k, v = jnp.split(channels, [key_width, 2 * key_width], -1)

    def unit_heads(x: Array) -> Array:
        x = x.reshape(rows, count, spec.key_heads, spec.key_dim)
        x *= lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)
        return jnp.repeat(x, spec.value_heads // spec.key_heads, 2)

    return unit_heads(q), unit_heads(k), v.reshape(rows, count, spec.value_heads, spec.value_dim)
