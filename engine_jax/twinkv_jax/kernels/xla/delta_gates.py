"""What surrounds the gated delta rule: the convolution and gates before it, and a norm after."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from twinkv_common.model.layers import GatedDelta

from ...cache.pool import from_bits, to_bits
from .delta import DeltaInputs

UNIT_EPS = 1e-6  # under the root of a query's or a key's length


class Projected(NamedTuple):
    """Each token's products with the weights, as `[..., channels]`."""

    qkv: Array
    z: Array  # gates the output
    a: Array  # sets how fast the state decays
    b: Array  # sets how strongly a token is written


class GateWeights(NamedTuple):
    convolution: Array  # [conv_width, 1, kernel]
    a_log: Array  # [H]
    dt_bias: Array  # [H]
    norm: Array  # [V]


class Updates(NamedTuple):
    """Each token turns a head's matrix into `decay * matrix + outer(key, value)`."""

    keys: Array  # [B, T, key heads * K]
    values: Array  # [B, T, H * V]
    decays: Array  # [B, T, H]


def join_conv_inputs(earlier: Array, projected: Projected) -> Array:
    """The convolution's inputs as bits: `earlier [B, kernel - 1, conv_width]`, then the step's."""
    # They are rounded before use, so that a result does not depend on where chunks end.
    return jnp.concatenate([earlier, to_bits(projected.qkv, earlier)], 1)


def latest_conv_inputs(conv_inputs: Array, counts: Array, length: int) -> Array:
    """The `length` inputs that end with each row's last real token."""
    return jax.vmap(partial(lax.dynamic_slice_in_dim, slice_size=length))(conv_inputs, counts)


def rule_inputs(
    spec: GatedDelta, weights: GateWeights, conv_inputs: Array, projected: Projected
) -> DeltaInputs:
    q, k, v = _split_heads(spec, _convolve(conv_inputs, weights.convolution))
    time_step = jax.nn.softplus(projected.a + weights.dt_bias)
    return DeltaInputs(
        q=q * spec.key_dim**-0.5,
        k=k,
        v=v,
        log_decay=-jnp.exp(weights.a_log) * time_step,
        beta=jax.nn.sigmoid(projected.b),
    )


def gate_outputs(spec: GatedDelta, weights: GateWeights, outputs: Array, z: Array) -> Array:
    """Normalise each head of the rule's `outputs [B,T,H,V]`, and gate it by `z [B,T,H*V]`."""
    scale = lax.rsqrt((outputs * outputs).mean(-1, keepdims=True) + spec.norm.eps)
    return (outputs * scale * weights.norm).reshape(z.shape) * jax.nn.silu(z)


def _convolve(inputs: Array, weight: Array) -> Array:
    """A causal convolution of each channel by itself, and then SiLU."""
    kernel = weight.shape[-1]
    count = inputs.shape[1] - (kernel - 1)
    terms = (from_bits(inputs[:, tap : tap + count]) * weight[:, 0, tap] for tap in range(kernel))
    return jax.nn.silu(sum(terms))


def _split_heads(spec: GatedDelta, channels: Array) -> tuple[Array, Array, Array]:
    """Queries and keys of unit length, and values."""
    rows, count, _ = channels.shape
    key_width = spec.key_heads * spec.key_dim
    q, k, v = jnp.split(channels, [key_width, 2 * key_width], -1)

    def unit_heads(x: Array) -> Array:
        x = x.reshape(rows, count, spec.key_heads, spec.key_dim)
        return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + UNIT_EPS)

    return unit_heads(q), unit_heads(k), v.reshape(rows, count, spec.value_heads, spec.value_dim)
