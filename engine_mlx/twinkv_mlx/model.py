"""One step over mlx-lm's modules: projections for all rows at once, mixing per sequence."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import mlx.core as mx
from mlx.nn.layers.activations import silu
from mlx_lm.models.gated_delta import gated_delta_update, normalize_qk

from twinkv_common.model.spec import ModelSpec

from .cache import KvBuffer, Recurrent


class Segment(NamedTuple):
    """One row's part of the packed tokens, and the state that the step updates."""

    tokens: slice
    kv: KvBuffer
    recurrent: list[Recurrent]
    inputs: list[tuple[mx.array, ...]] | None = (
        None  # if given, gets each delta layer's, for `replay`
    )
    ahead: int = 0  # how far past the sequence's end the tokens stand


class Forward:
    def __init__(self, model: Any, spec: ModelSpec, rank: int | None) -> None:
        """With a rank, the model and its spec are that rank's part."""
        self._model, self._spec, self._rank = model, spec, rank
        self._wavelengths = mx.array([1 / frequency for frequency in spec.rope.frequencies])
        turned = mx.arange(spec.head_dim) < 2 * len(spec.rope.frequencies)
        self._gain = mx.where(turned, spec.rope.gain, 1.0)

    def hidden(self, tokens: mx.array, segments: Sequence[Segment]) -> mx.array:
        """`[1, tokens, width]`."""
        x = self._embed(tokens)
        kinds = self._spec.recurrent_layers
        for n, layer in enumerate(self._model.model.layers):
            among_its_kind = kinds[:n].count(kinds[n])
            normed = layer.input_layernorm(x)
            if kinds[n]:
                x = x + self._delta_net(layer.linear_attn, among_its_kind, normed, segments)
            else:
                x = x + self._attention(layer.self_attn, among_its_kind, normed, segments)
            x = x + self._total(layer.mlp(layer.post_attention_layernorm(x)))
        hidden: mx.array = self._model.model.norm(x)
        return hidden

    def logits(self, hidden: mx.array) -> mx.array:
        head = self._model.model.embed_tokens.as_linear if self._spec.tied else self._model.lm_head
        logits: mx.array = head(hidden)
        if self._rank is not None:
            logits = mx.distributed.all_gather(logits.T).T
        return logits.astype(mx.float32)

    def head(self, tokens: mx.array, before: mx.array, segments: Sequence[Segment]) -> mx.array:
        """The MTP head, on each token and the hidden vector before it."""
        mtp, embedded = self._model.mtp, self._embed(tokens)
        x = mtp.fc(
            mx.concatenate(
                [mtp.pre_fc_norm_embedding(embedded), mtp.pre_fc_norm_hidden(before)], -1
            )
        )
        [layer] = mtp.layers
        x = x + self._attention(
            layer.self_attn, self._spec.kv_layers - 1, layer.input_layernorm(x), segments
        )
        result: mx.array = mtp.norm(x + self._total(layer.mlp(layer.post_attention_layernorm(x))))
        return result

    def replay(
        self, before: list[Recurrent], inputs: list[tuple[mx.array, ...]], count: int
    ) -> list[Recurrent]:
        """Each delta layer's state after the first `count` tokens of a step."""
        modules = [
            layer.linear_attn for layer in self._model.model.layers if inputs and layer.is_linear
        ]
        return [
            _recur(module, state, *(part[:, :count] for part in given))[1]
            for module, state, given in zip(modules, before, inputs, strict=False)
        ]

    def turned(self, keys: mx.array, shift: int) -> mx.array:
        """Keys moved by `shift` positions."""
        angles = shift / self._wavelengths
        first, second, rest = mx.split(keys, [angles.size, 2 * angles.size], axis=-1)
        cos, sin = mx.cos(angles), mx.sin(angles)
        return mx.concatenate(
            [first * cos - second * sin, second * cos + first * sin, rest], -1
        ).astype(keys.dtype)

    def _total(self, x: mx.array) -> mx.array:
        return x if self._rank is None else mx.distributed.all_sum(x)

    def _embed(self, tokens: mx.array) -> mx.array:
        size, embed = self._spec.vocab, self._model.model.embed_tokens
        if self._rank is None:
            return cast(mx.array, embed(tokens))
        return self._total(embed(tokens % size) * mx.equal(tokens // size, self._rank)[..., None])

    def _attention(
        self, module: Any, layer: int, x: mx.array, segments: Sequence[Segment]
    ) -> mx.array:
        spec, count = self._spec, x.shape[1]
        q = module.q_proj(x).reshape(1, count, spec.heads, -1)
        k = module.k_proj(x).reshape(1, count, spec.kv_heads, -1)
        v = module.v_proj(x).reshape(1, count, spec.kv_heads, -1)
        gate = None
        if spec.architecture == "qwen3_5":
            q, gate = mx.split(q, 2, axis=-1)
        if spec.architecture != "llama":
            q, k = module.q_norm(q), module.k_norm(k)
        outputs = []
        for tokens, kv, _, _, ahead in segments:
            start = kv.length + ahead
            queries, keys, values = (part[:, tokens].swapaxes(1, 2) for part in (q, k, v))
            queries, keys = self._rotate(queries, start), self._rotate(keys, start)
            keys, values = kv.append(layer, keys, values, start)
            mask = "causal" if queries.shape[2] > 1 else None
            outputs.append(
                mx.fast.scaled_dot_product_attention(
                    queries, keys, values, scale=module.scale, mask=mask
                )
            )
        out = mx.concatenate(outputs, axis=2).swapaxes(1, 2)
        if gate is not None:
            out = out * mx.sigmoid(gate)
        return self._total(module.o_proj(out.reshape(1, count, -1)))

    def _rotate(self, x: mx.array, offset: int) -> mx.array:
        if self._spec.rope.gain != 1:
            x = x * self._gain.astype(x.dtype)
        dims = 2 * len(self._spec.rope.frequencies)
        return mx.fast.rope(
            x, dims, traditional=False, base=None, scale=1.0, offset=offset, freqs=self._wavelengths
        )

    def _delta_net(
        self, module: Any, layer: int, x: mx.array, segments: Sequence[Segment]
    ) -> mx.array:
        qkv, a, b = module.in_proj_qkv(x), module.in_proj_a(x), module.in_proj_b(x)
        outputs = []
        for tokens, _, recurrent, inputs, _ in segments:
            given = qkv[:, tokens], a[:, tokens], b[:, tokens]
            if inputs is not None:
                inputs.append(given)
            out, recurrent[layer] = _recur(module, recurrent[layer], *given)
            outputs.append(out)
        out = mx.concatenate(outputs, axis=1)
        out = module.norm(out, module.in_proj_z(x).reshape(out.shape))
        return self._total(module.out_proj(out.reshape(1, x.shape[1], -1)))


def _recur(
    module: Any, state: Recurrent, qkv: mx.array, a: mx.array, b: mx.array
) -> tuple[mx.array, Recurrent]:
    inputs = mx.concatenate([state.window, qkv], axis=1)
    q, k, v = mx.split(silu(module.conv1d(inputs)), [module.key_dim, 2 * module.key_dim], axis=-1)
    q, k = (part.reshape(1, -1, module.num_k_heads, module.head_k_dim) for part in (q, k))
    v = v.reshape(1, -1, module.num_v_heads, module.head_v_dim)
    q, k = normalize_qk(q, k, inv_scale=module.head_k_dim**-0.5, eps=1e-6)
    out, matrix = gated_delta_update(q, k, v, a, b, module.A_log, module.dt_bias, state.matrix)
    # Gathered, as a slice would keep the whole chunk's inputs alive in a checkpoint.
    return out, Recurrent(matrix, inputs[:, mx.arange(qkv.shape[1], inputs.shape[1])])
