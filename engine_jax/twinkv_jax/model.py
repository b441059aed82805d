"""The forward pass of Llama, Qwen3 and Qwen3.5, as pure functions. Activations are float32."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from twinkv_common.spec import ModelSpec

from .cache import PAGE, Cache, KvPool, Slots, from_bits, to_bits
from .kernels import delta_rule, matmul, paged_attention
from .weights import Tensors


class Batch(NamedTuple):
    """Where each row stands. A row of padding has a count of 0 and a lane past the last."""

    lanes: Array  # [B]
    starts: Array  # [B] tokens already cached
    counts: Array  # [B] real tokens in this step
    table: Array  # [B, pages]


@jax.jit
def embed(embedding: Array, tokens: Array) -> Array:
    return embedding[tokens].astype(jnp.float32)


@partial(jax.jit, static_argnames=("spec", "block"), donate_argnames="cache")
def run_layers(
    spec: ModelSpec, block: int, layers: list[Tensors], cache: Cache, x: Array, batch: Batch
) -> tuple[Array, Cache]:
    """A few consecutive layers. All such groups of a model share one compiled program."""
    updated: Cache = []
    for w, held in zip(layers, cache, strict=True):
        normed = _norm(x, w["input_layernorm.weight"], spec.norm_eps)
        if isinstance(held, Slots):
            with jax.named_scope("delta_net"):
                mixed, held = _delta_net(spec, w, held, normed, batch)
        else:
            with jax.named_scope("attention"):
                mixed, held = _attention(spec, block, w, held, normed, batch)
        updated.append(held)
        x = x + mixed
        with jax.named_scope("mlp"):
            normed = _norm(x, w["post_attention_layernorm.weight"], spec.norm_eps)
            gate, up = (_linear(normed, w, f"mlp.{name}_proj") for name in ("gate", "up"))
            x = x + _linear(jax.nn.silu(gate) * up, w, "mlp.down_proj")
    return x, updated


@jax.jit
def last_hidden(x: Array, counts: Array) -> Array:
    return jnp.take_along_axis(x, jnp.maximum(counts - 1, 0)[:, None, None], axis=1)


@partial(jax.jit, static_argnames="eps")
def project(eps: float, norm: Array, head: Array, x: Array) -> Array:
    """Logits `[B, vocab]` from `x [B, 1, width]`."""
    return matmul(_norm(x[:, 0], norm, eps), head)


def _attention(
    spec: ModelSpec, block: int, w: Tensors, pool: KvPool, x: Array, batch: Batch
) -> tuple[Array, KvPool]:
    rows, count, _ = x.shape
    q = _linear(x, w, "self_attn.q_proj").reshape(rows, count, spec.heads, -1)
    k, v = (
        _linear(x, w, f"self_attn.{name}_proj").reshape(rows, count, spec.kv_heads, -1)
        for name in "kv"
    )
    q, gate = q[..., : spec.head_dim], q[..., spec.head_dim :]
    if "self_attn.q_norm.weight" in w:
        q = _norm(q, w["self_attn.q_norm.weight"], spec.norm_eps)
        k = _norm(k, w["self_attn.k_norm.weight"], spec.norm_eps)
    positions = batch.starts[:, None] + jnp.arange(count)
    q, k = _rotate(spec, q, positions), _rotate(spec, k, positions)

    pages = jnp.take_along_axis(batch.table, positions // PAGE, axis=1, mode="clip")
    pages = jnp.where(jnp.arange(count) < batch.counts[:, None], pages, len(pool.keys))
    pool = KvPool(
        *(
            part.at[pages, positions % PAGE].set(to_bits(new, part), mode="drop")
            for part, new in zip(pool, (k, v), strict=True)
        )
    )
    grouped = q.reshape(rows, count, spec.kv_heads, -1, spec.head_dim)
    lengths = batch.starts + batch.counts
    out = paged_attention(grouped, pool, batch.table, positions, lengths, block).reshape(q.shape)
    if gate.size:
        out = out * jax.nn.sigmoid(gate)
    return _linear(out.reshape(rows, count, -1), w, "self_attn.o_proj"), pool


def _delta_net(
    spec: ModelSpec, w: Tensors, slots: Slots, x: Array, batch: Batch
) -> tuple[Array, Slots]:
    d = spec.delta
    assert d
    rows, count, _ = x.shape
    state, window = (part.at[batch.lanes].get(mode="clip") for part in slots)
    # Rounded as the window stores them, so that a result does not depend on where chunks end.
    fresh = to_bits(_linear(x, w, "linear_attn.in_proj_qkv"), window)
    inputs = jnp.concatenate([window, fresh], 1)
    window = jax.vmap(partial(lax.dynamic_slice_in_dim, slice_size=d.kernel - 1))(
        inputs, batch.counts
    )
    taps = w["linear_attn.conv1d.weight"][:, 0]
    mixed = jax.nn.silu(
        sum(from_bits(inputs[:, n : n + count]) * taps[:, n] for n in range(d.kernel))
    )

    q, k, v = jnp.split(mixed, [d.key_heads * d.key_dim, 2 * d.key_heads * d.key_dim], -1)
    q, k = (
        jnp.repeat(
            _unit(part.reshape(rows, count, d.key_heads, -1)), d.value_heads // d.key_heads, 2
        )
        for part in (q, k)
    )
    real = (jnp.arange(count) < batch.counts[:, None])[..., None]
    rate = jax.nn.softplus(_linear(x, w, "linear_attn.in_proj_a") + w["linear_attn.dt_bias"])
    out, state = delta_rule(
        q * d.key_dim**-0.5,
        k,
        v.reshape(rows, count, d.value_heads, -1),
        jnp.where(real, -jnp.exp(w["linear_attn.A_log"]) * rate, 0),
        jnp.where(real, jax.nn.sigmoid(_linear(x, w, "linear_attn.in_proj_b")), 0),
        state,
    )
    out = _norm(out, w["linear_attn.norm.weight"], spec.norm_eps).reshape(rows, count, -1)
    out = out * jax.nn.silu(_linear(x, w, "linear_attn.in_proj_z"))
    slots = Slots(
        slots.matrix.at[batch.lanes].set(state, mode="drop"),
        slots.window.at[batch.lanes].set(window, mode="drop"),
    )
    return _linear(out, w, "linear_attn.out_proj"), slots


def _linear(x: Array, w: Tensors, name: str) -> Array:
    y = matmul(x, w[f"{name}.weight"])
    return y + w[f"{name}.bias"] if f"{name}.bias" in w else y


def _norm(x: Array, weight: Array, eps: float) -> Array:
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def _unit(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def _rotate(spec: ModelSpec, x: Array, positions: Array) -> Array:
    angles = positions[:, :, None, None] * jnp.array(spec.rope.frequencies)
    cos, sin = spec.rope.gain * jnp.cos(angles), spec.rope.gain * jnp.sin(angles)
    first, second, rest = jnp.split(x, [angles.shape[-1], 2 * angles.shape[-1]], -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)
