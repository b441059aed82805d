"""Linear attention by the gated delta rule, on mlx-lm's kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
from mlx.nn.layers.activations import silu
from mlx_lm.models.activations import precise_swiglu
from mlx_lm.models.gated_delta import gated_delta_update, normalize_qk

from twinkv_common.model import layers as declared
from twinkv_common.model.tensors import StateKey

from ..cache.state import Tensors
from ..weights.modules import Weights
from .mixer import Mixer, Segment

_QK_NORM_EPS = 1e-6


class _Inputs(NamedTuple):
    """Some tokens' projections, each `[1, tokens, channels]`."""

    qkv: mx.array
    a: mx.array  # sets how fast the state decays
    b: mx.array  # sets how strongly a token is written

    def of(self, tokens: slice) -> "_Inputs":
        return _Inputs(self.qkv[:, tokens], self.a[:, tokens], self.b[:, tokens])


class GatedDelta(Mixer):
    """Its state is `matrix` and `conv_inputs`.

    The kernel takes the first as `[1, value_heads, value_dim, key_dim]`, which is the transpose of
    its declaration. The second is `[1, kernel - 1, conv_width]`.
    """

    def __init__(self, spec: declared.GatedDelta, weights: Weights, layer: int) -> None:
        self._spec = spec
        self._matrix_key = StateKey(layer, "matrix")
        self._conv_key = StateKey(layer, "conv_inputs")
        self._norm = weights.norm(spec.norm)
        own = weights.under(spec.name)
        self._in_proj_qkv = own.linear("in_proj_qkv")
        self._in_proj_z = own.linear("in_proj_z")
        self._in_proj_a = own.linear("in_proj_a")
        self._in_proj_b = own.linear("in_proj_b")
        self._out_proj = own.linear("out_proj")
        self._conv_weight = own.tensor("conv1d.weight")
        self._a_log = own.tensor("A_log")
        self._dt_bias = own.tensor("dt_bias")

    def __call__(self, x: mx.array, segments: Sequence[Segment]) -> mx.array:
        inputs = _Inputs(self._in_proj_qkv(x), self._in_proj_a(x), self._in_proj_b(x))
        outputs = [self._mix(segment, inputs.of(segment.tokens)) for segment in segments]
        output = mx.concatenate(outputs, axis=1)
        gate = self._in_proj_z(x).reshape(output.shape)
        output = precise_swiglu(output, gate, self._norm(output))
        return self._out_proj(output.reshape(1, x.shape[1], -1))

    def from_declared(self, name: str, tensor: mx.array, length: int) -> mx.array:
        if name == self._matrix_key.name:
            tensor = mx.contiguous(tensor.swapaxes(-1, -2))
        return tensor[None]

    def to_declared(self, name: str, tensor: mx.array, length: int) -> mx.array:
        if name == self._matrix_key.name:
            tensor = tensor.swapaxes(-1, -2)
        return tensor[0]

    def _mix(self, segment: Segment, inputs: _Inputs) -> mx.array:
        before = segment.state
        whole = segment.count
        output, after = self._recur(before, inputs)

        def state_after(count: int) -> Tensors:
            if count == whole:
                return after
            # After a rejected draft, only the recurrence runs again, over the tokens kept.
            _, state = self._recur(before, inputs.of(slice(count)))
            return state

        segment.updates.append(state_after)
        return output

    def _recur(self, state: Tensors, inputs: _Inputs) -> tuple[mx.array, Tensors]:
        """The `[1, tokens, value_heads, value_dim]` output, and the state after it."""
        spec = self._spec
        count = inputs.qkv.shape[1]
        joined = mx.concatenate([state[self._conv_key], inputs.qkv], axis=1)
        convolved = silu(mx.conv1d(joined, self._conv_weight, groups=spec.conv_width))
        query_width, key_width, _ = spec.conv_sections
        queries, keys, values = mx.split(convolved, [query_width, query_width + key_width], axis=-1)
        queries, keys = normalize_qk(
            queries.reshape(1, count, spec.key_heads, spec.key_dim),
            keys.reshape(1, count, spec.key_heads, spec.key_dim),
            inv_scale=spec.key_dim**-0.5,
            eps=_QK_NORM_EPS,
        )
        output, matrix = gated_delta_update(
            q=queries,
            k=keys,
            v=values.reshape(1, count, spec.value_heads, spec.value_dim),
            a=inputs.a,
            b=inputs.b,
            A_log=self._a_log,
            dt_bias=self._dt_bias,
            state=state[self._matrix_key],
        )
        # This is a gather, because a slice would keep a whole chunk's inputs alive in a checkpoint.
        conv_inputs = joined[:, mx.arange(count, joined.shape[1])]
        return output, {self._matrix_key: matrix, self._conv_key: conv_inputs}
