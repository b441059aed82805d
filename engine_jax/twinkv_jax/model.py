"""The forward pass of the Llama and Qwen families, as pure functions. Activations are float32."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from twinkv_common.model.spec import ModelSpec

from .cache import PAGE, Cache, KvPool, Slots, from_bits, to_bits
from .experts import mix
from .kernels import Kernels
from .mesh import program
from .packed import Matrix
from .weights import Tensors


class Batch(NamedTuple):
    """Where each row stands. A row of padding has a count of 0 and a lane past the last."""

    lanes: Array  # [B]
    starts: Array  # [B] tokens already cached
    counts: Array  # [B] real tokens in this step
    table: Array  # [B, pages]


@program(static="kernels width")
def begin(
    kernels: Kernels, embedding: Matrix, packed: Array, width: int
) -> tuple[Array, Batch, Array]:
    """The tokens, the batch and the embeddings. One transfer brings each row's first two."""
    tokens, (lanes, starts, counts) = packed[:, :width], packed[:, width : width + 3].T
    batch = Batch(lanes, starts, counts, packed[:, width + 3 :])
    return tokens, batch, kernels.embed(embedding, tokens)


class Recurrence(NamedTuple):
    """A delta layer's inputs for some tokens: all that it takes to run them again."""

    qkv: Array  # as bits
    a: Array
    b: Array


@program(static="spec kernels tentative", donate="cache")
def run_layers(
    spec: ModelSpec,
    kernels: Kernels,
    tentative: bool,
    layers: list[Tensors],
    cache: Cache,
    x: Array,
    batch: Batch,
) -> tuple[Array, Cache, list[Recurrence]]:
    """A few consecutive layers. All such groups of a model share one compiled program.

    If `tentative`, recurrent states stay as they were, and their inputs are returned for `replay`.
    """
    updated: Cache = []
    inputs = []
    for w, held in zip(layers, cache, strict=True):
        if isinstance(held, KvPool):
            x, held = attention_layer(spec, kernels, w, held, x, batch)
        else:
            assert isinstance(held, Slots)
            x, after, recurrence = _delta_layer(spec, kernels, w, held, x, batch)
            held = held if tentative else after
            inputs += [recurrence] * tentative
        updated.append(held)
    return x, updated, inputs


@program(static="spec kernels", donate="slots")
def replay(
    spec: ModelSpec,
    kernels: Kernels,
    layers: list[Tensors],
    slots: list[Slots],
    inputs: list[Recurrence],
    batch: Batch,
) -> list[Slots]:
    """Advance recurrent states over the first `batch.counts` tokens of a tentative step."""
    return [
        _recur(spec, kernels, *layer, batch)[1] for layer in zip(layers, slots, inputs, strict=True)
    ]


# Traced once for each shape, however many layers there are.
@program(static="spec kernels")
def attention_layer(
    spec: ModelSpec, kernels: Kernels, w: Tensors, pool: KvPool, x: Array, batch: Batch
) -> tuple[Array, KvPool]:
    with jax.named_scope("attention"):
        normed = rms_norm(x, w["input_layernorm.weight"], spec.norm_eps)
        mixed, pool = _attention(spec, kernels, w, pool, normed, batch)
    return _with_mlp(spec, kernels, w, x + kernels.total(mixed)), pool


@program(static="spec kernels")
def _delta_layer(
    spec: ModelSpec, kernels: Kernels, w: Tensors, slots: Slots, x: Array, batch: Batch
) -> tuple[Array, Slots, Recurrence]:
    with jax.named_scope("delta_net"):
        normed = rms_norm(x, w["input_layernorm.weight"], spec.norm_eps)
        qkv, a, b, z = (
            _linear(kernels, normed, w, f"linear_attn.in_proj_{n}") for n in ("qkv", *"abz")
        )
        # Rounded as the window stores them, so that a result does not depend on where chunks end.
        inputs = Recurrence(to_bits(qkv, slots.window), a, b)
        out, slots = _recur(spec, kernels, w, slots, inputs, batch)
        out = rms_norm(out, w["linear_attn.norm.weight"], spec.norm_eps).reshape(z.shape)
        mixed = _linear(kernels, out * jax.nn.silu(z), w, "linear_attn.out_proj")
    return _with_mlp(spec, kernels, w, x + kernels.total(mixed)), slots, inputs


def _with_mlp(spec: ModelSpec, kernels: Kernels, w: Tensors, x: Array) -> Array:
    with jax.named_scope("mlp"):
        normed = rms_norm(x, w["post_attention_layernorm.weight"], spec.norm_eps)
        if not spec.experts:
            return x + kernels.total(_mlp(kernels, normed, w, "mlp"))
        out = mix(spec.experts, kernels, w, normed)
        if spec.mlp_width:
            share = jax.nn.sigmoid(_linear(kernels, normed, w, "mlp.shared_expert_gate"))
            out += share * _mlp(kernels, normed, w, "mlp.shared_expert")
        return x + kernels.total(out)


def _mlp(kernels: Kernels, x: Array, w: Tensors, name: str) -> Array:
    gate, up = (_linear(kernels, x, w, f"{name}.{part}_proj") for part in ("gate", "up"))
    return _linear(kernels, jax.nn.silu(gate) * up, w, f"{name}.down_proj")


@program(static="spec", donate="pools")
def move_tokens(
    spec: ModelSpec, pools: list[KvPool], source: Array, target: Array, shift: Array
) -> list[KvPool]:
    """Copy KV between slots, given as `[2, n]` pages and offsets, turning keys by `shift`."""
    moved = []
    for keys, values in pools:
        turned = _rotate(spec, from_bits(keys[*source])[None], shift[None], gain=1.0)[0]
        keys = keys.at[*target].set(to_bits(turned, keys), mode="drop")
        moved.append(KvPool(keys, values.at[*target].set(values[*source], mode="drop")))
    return moved


@program()
def last_hidden(x: Array, counts: Array) -> Array:
    return jnp.take_along_axis(x, jnp.maximum(counts - 1, 0)[:, None, None], axis=1)


@program(static="kernels eps")
def project(kernels: Kernels, eps: float, norm: Array, head: Matrix, x: Array) -> list[Array]:
    """`B * T` rows of logits from `x [B, T, width]`."""
    return list(kernels.logits(rms_norm(x.reshape(-1, x.shape[-1]), norm, eps), head))


def _attention(
    spec: ModelSpec, kernels: Kernels, w: Tensors, pool: KvPool, x: Array, batch: Batch
) -> tuple[Array, KvPool]:
    rows, count, _ = x.shape
    q = _linear(kernels, x, w, "self_attn.q_proj").reshape(rows, count, spec.heads, -1)
    k, v = (
        _linear(kernels, x, w, f"self_attn.{name}_proj").reshape(rows, count, spec.kv_heads, -1)
        for name in "kv"
    )
    q, gate = q[..., : spec.head_dim], q[..., spec.head_dim :]
    if "self_attn.q_norm.weight" in w:
        q = rms_norm(q, w["self_attn.q_norm.weight"], spec.norm_eps)
        k = rms_norm(k, w["self_attn.k_norm.weight"], spec.norm_eps)
    positions = batch.starts[:, None] + jnp.arange(count)
    q, k = (_rotate(spec, part, positions, spec.rope.gain) for part in (q, k))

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
    out = kernels.attention(grouped, pool, batch.table, batch.starts, lengths).reshape(q.shape)
    if gate.size:
        out = out * jax.nn.sigmoid(gate)
    return _linear(kernels, out.reshape(rows, count, -1), w, "self_attn.o_proj"), pool


def _recur(
    spec: ModelSpec, kernels: Kernels, w: Tensors, slots: Slots, given: Recurrence, batch: Batch
) -> tuple[Array, Slots]:
    d = spec.delta
    assert d
    rows, count, _ = given.qkv.shape
    window = slots.window.at[batch.lanes].get(mode="clip")
    inputs = jnp.concatenate([window, given.qkv], 1)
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
    rate = jax.nn.softplus(given.a + w["linear_attn.dt_bias"])
    steps = (
        q * d.key_dim**-0.5,
        k,
        v.reshape(rows, count, d.value_heads, -1),
        jnp.where(real, -jnp.exp(w["linear_attn.A_log"]) * rate, 0),
        jnp.where(real, jax.nn.sigmoid(given.b), 0),
    )
    out, matrix = kernels.delta_rule(steps, slots.matrix, batch.lanes)
    return out, Slots(matrix, slots.window.at[batch.lanes].set(window, mode="drop"))


def _linear(kernels: Kernels, x: Array, w: Tensors, name: str) -> Array:
    y = kernels.matmul(x, w[f"{name}.weight"])
    return y + w[f"{name}.bias"] if f"{name}.bias" in w else y


def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def _unit(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def _rotate(spec: ModelSpec, x: Array, positions: Array, gain: float) -> Array:
    angles = positions[:, :, None, None] * jnp.array(spec.rope.frequencies)
    cos, sin = gain * jnp.cos(angles), gain * jnp.sin(angles)
    first, second, rest = jnp.split(x, [angles.shape[-1], 2 * angles.shape[-1]], -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)
