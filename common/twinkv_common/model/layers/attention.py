"""Causal grouped-query attention, over the whole context or over a sliding window."""

from dataclasses import dataclass, replace

from ..rope import Rope
from ..support import Kind
from ..tensors import Split, State, Weight, column_parallel, per_rank, prefixed, row_parallel
from .norm import Norm, norm_weights


@dataclass(frozen=True, kw_only=True)
class QueryScale:
    """Llama 4's scale on the query at position p: `1 + beta * log(1 + p // period)`.

    It is in no key, so a slide has only to rotate them.
    """

    beta: float
    period: int


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Queries, keys and values are projected and normed head by head. The first two are rotated."""

    name: str = "self_attn"
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # on the scores
    rope: Rope
    window: int | None = None  # how many tokens a query sees, counting its own
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    query_scale: QueryScale | None = None
    # Each head's sink is one more score in its softmax, unscaled, whose value is zero.
    sinks: bool = False
    # If so, there is no `v_proj`: values are the output of `k_proj`, before `k_norm` and RoPE.
    values_from_keys: bool = False
    # The index of an earlier layer whose keys and values this one attends over. It then has only
    # queries and no state, and its window, RoPE and KV heads are that layer's.
    kv_layer: int | None = None
    # If gated, `q_proj` gives each head a query and then a gate, whose sigmoid scales its output.
    gated: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    kv_group: int | None = None  # under `--kv-bits 8`, the channels that share a scale and a bias

    @property
    def kind(self) -> Kind:
        return Kind.SLIDING_ATTENTION if self.window else Kind.ATTENTION

    @property
    def inputs(self) -> tuple[str, ...]:
        """The projections of the layer's input."""
        if self.kv_layer is not None:
            return ("q_proj",)
        if self.values_from_keys:
            return ("q_proj", "k_proj")
        return ("q_proj", "k_proj", "v_proj")

    @property
    def weights(self) -> dict[str, Weight]:
        queries = self.heads * self.head_dim
        q_outputs = 2 * queries if self.gated else queries
        kv_outputs = self.kv_heads * self.head_dim
        by_kv_head = Split(axis=0, most_parts=self.kv_heads)
        own = column_parallel("q_proj", self.width, q_outputs, bias=self.qkv_bias)
        for name in self.inputs[1:]:
            own |= column_parallel(
                name, self.width, kv_outputs, bias=self.qkv_bias, split=by_kv_head
            )
        own |= row_parallel("o_proj", queries, self.width, bias=self.output_bias)
        if self.sinks:
            own["sinks"] = Weight(shape=(self.heads,), role="vector", split=Split(axis=0))
        weights = prefixed(self.name, own) | norm_weights(self.q_norm)
        if self.kv_layer is None:
            weights |= norm_weights(self.k_norm, self.v_norm)
        return weights

    @property
    def states(self) -> dict[str, State]:
        """Keys are kept after RoPE.

        A window cannot be rewound, so it is checkpoint state. It is a ring: the token at position
        p is in slot p % window, and slots that were never written hold zeros.

        In 8 bits, a key or a value is `scale * byte + bias`, as in MLX's affine format.
        """
        if self.kv_layer is not None:
            return {}
        by_kv_head = Split(axis=-2, most_parts=self.kv_heads)
        token = (self.kv_heads, self.head_dim)
        if self.window:
            ring = State(
                shape=(self.window, *token), per_token=False, export="sliding_kv", split=by_kv_head
            )
            return {"window_keys": ring, "window_values": ring}
        kv = State(shape=token, per_token=True, export="kv", split=by_kv_head)
        if not self.kv_group:
            return {"keys": kv, "values": kv}
        packed = replace(kv, packed=True)
        groups = (self.kv_heads, self.head_dim // self.kv_group)
        scales = replace(kv, shape=groups, export="kv_scales")
        return {
            "keys": packed,
            "values": packed,
            "key_scales": scales,
            "key_biases": scales,
            "value_scales": scales,
            "value_biases": scales,
        }

    def sharded(self, tp_size: int) -> "Attention":
        heads = per_rank(self.heads, tp_size, "query heads")
        if tp_size % self.kv_heads == 0:  # neighbouring ranks hold copies of one KV head
            return replace(self, heads=heads, kv_heads=1)
        return replace(self, heads=heads, kv_heads=per_rank(self.kv_heads, tp_size, "KV heads"))
