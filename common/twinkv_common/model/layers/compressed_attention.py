"""DeepSeek V4's attention: a sliding window, and a compressed row for each group of tokens."""

from dataclasses import dataclass, replace

from ..rope import Rope
from ..support import Kind
from ..tensors import (
    Split,
    State,
    Weight,
    column_parallel,
    matrix,
    per_rank,
    prefixed,
    row_parallel,
)
from .norm import Norm, norm_weights


@dataclass(frozen=True, kw_only=True)
class Compressor:
    """Pools each group of `rate` tokens into one row. Group g starts at position `g * rate`.

    The token at position p has the values `kv_proj(x)` and the gates
    `gate_proj(x) + position_bias[p % rate]`. Each channel is pooled on its own, in float32: its
    *mean* weights the values by the softmax of the gates, and its *mass* is the log of the sum of
    their exponentials. A mean and its mass stand for their tokens in any later pooling, as the
    value and the gate of one token.

    With `overlap` there are twice as many channels as a row has. Row g then pools the first half of
    group g - 1, if there is one, with the second half of group g.

    A row is its mean, normed, rotated to its group's first position under the layer's RoPE, and
    rounded to the model's type before any use. The query at position p sees the rows
    `g < (p + 1) // rate`, so a group's last token sees that group's row.
    """

    name: str  # of its weights
    label: str  # which starts the names of its states
    width: int
    dim: int  # of a row
    rate: int
    overlap: bool
    eps: float

    @property
    def channels(self) -> int:
        return 2 * self.dim if self.overlap else self.dim

    @property
    def slice_dim(self) -> int:
        """How many channels of a row one token keeps."""
        return -(-self.dim // self.rate)

    @property
    def norm(self) -> Norm:
        return Norm(name=f"{self.name}.kv_norm", size=self.dim, eps=self.eps)

    @property
    def weights(self) -> dict[str, Weight]:
        own = {
            "kv_proj.weight": matrix(self.channels, self.width),
            "gate_proj.weight": matrix(self.channels, self.width),
            "position_bias": Weight(shape=(self.rate, self.channels), role="vector", float32=True),
        }
        return prefixed(self.name, own) | self.norm.weights

    @property
    def states(self) -> dict[str, State]:
        """Each name follows the label and an underscore. After n tokens, they hold:

        `slices`, for each token: row g is padded with zeros to `rate * slice_dim` channels and cut
        into `rate` slices, and the token at position `(g + 1) * rate + j` keeps slice j. The tokens
        of group 0 keep zeros. So a token's state depends on earlier tokens alone and is never
        rewritten, as with ordinary KV, and a reshape of the tokens from `rate` on gives the rows.

        `last_row`: row `n // rate - 1`, whose slices are not all written yet, or zeros if n < rate.

        `open_group`: the mean and then the mass of the last `n % rate` tokens, or zeros if there
        are none. Only n says whether there are any.

        `last_group`, with overlap: the mean and then the mass of the first half of group
        `n // rate - 1`, or zeros if n < rate.
        """
        checkpoint = {"last_row": (self.dim,), "open_group": (2, self.channels)}
        if self.overlap:
            checkpoint["last_group"] = (2, self.dim)
        export = f"{self.label}{self.rate}"  # layers of other rates have other shapes
        states = {
            "slices": State(shape=(self.slice_dim,), per_token=True, export=f"{export}_slices")
        }
        for name, shape in checkpoint.items():
            states[name] = State(
                shape=shape, per_token=False, export=f"{export}_{name}", float32=name != "last_row"
            )
        return {self.state_name(name): state for name, state in states.items()}

    def state_name(self, name: str) -> str:
        return f"{self.label}_{name}"


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Chooses the `top_k` rows that a query attends to, or all that it sees if they are fewer.

    Its keys are the rows of a compressor of its own. Its queries are `q_b_proj` of the layer's
    normed low-rank query, rotated under the layer's RoPE, with no norm. In float32, a row's score
    is the sum over the heads of `scale * weights_proj(x)[head] * relu(query[head] . key)`.

    The ReLU makes many scores exactly zero. Among equal scores the earlier row wins, and -0.0
    equals 0.0, so the choice depends neither on the engine nor on where chunks end.
    """

    heads: int
    head_dim: int
    top_k: int

    @property
    def scale(self) -> float:
        return float((self.heads * self.head_dim) ** -0.5)


@dataclass(frozen=True, kw_only=True)
class CompressedAttention:
    """All heads share one vector for each token or row, which is both its key and its value.

    A head's query is `q_b_proj(q_a_norm(q_a_proj(x)))`, normed with no weight, and rotated. A
    token's vector is `kv_norm(kv_proj(x))`, rotated, and rounded to the model's type before any
    use. One softmax covers the window's tokens, the compressed rows, and the head's sink, which is
    a score with no value. Since the values are rotated, each output is rotated back by its query's
    position. The heads then form `output_groups` groups of neighbours. Each group goes through its
    own `output_rank` rows of `o_a_proj`, and all the results through `o_b_proj`.

    Tensor parallelism splits the heads and their groups. The shared vectors, the compressors, the
    indexer and all the state are whole on every rank.
    """

    name: str = "self_attn"
    width: int
    heads: int
    head_dim: int
    query_rank: int
    output_groups: int
    output_rank: int  # of each group
    window: int  # how many tokens a query sees, counting its own
    rope: Rope
    eps: float  # of every norm
    rate: int | None = None  # the tokens in a group, or None if the layer has only its window
    overlap: bool = False
    indexer: Indexer | None = None  # without one, a query attends to all the rows that it sees

    @property
    def kind(self) -> Kind:
        return Kind.COMPRESSED_ATTENTION

    @property
    def scale(self) -> float:
        """On the scores, other than the sinks."""
        return float(self.head_dim**-0.5)

    @property
    def q_a_norm(self) -> Norm:
        return Norm(name=f"{self.name}.q_a_norm", size=self.query_rank, eps=self.eps)

    @property
    def kv_norm(self) -> Norm:
        return Norm(name=f"{self.name}.kv_norm", size=self.head_dim, eps=self.eps)

    @property
    def indexer_name(self) -> str:
        return f"{self.name}.compressor.indexer"

    @property
    def compressor(self) -> Compressor | None:
        """It makes the rows that queries attend to."""
        if not self.rate:
            return None
        return Compressor(
            name=f"{self.name}.compressor",
            label="compressed",
            width=self.width,
            dim=self.head_dim,
            rate=self.rate,
            overlap=self.overlap,
            eps=self.eps,
        )

    @property
    def index_compressor(self) -> Compressor | None:
        """It makes the indexer's keys, one for each of those rows."""
        if not self.indexer or not self.compressor:
            return None
        dim = self.indexer.head_dim
        return replace(self.compressor, name=self.indexer_name, label="index", dim=dim)

    @property
    def compressors(self) -> list[Compressor]:
        return [each for each in (self.compressor, self.index_compressor) if each]

    @property
    def weights(self) -> dict[str, Weight]:
        queries = self.heads * self.head_dim
        grouped = self.output_groups * self.output_rank
        own = {
            "q_a_proj.weight": matrix(self.query_rank, self.width),
            **column_parallel("q_b_proj", self.query_rank, queries),
            "kv_proj.weight": matrix(self.head_dim, self.width),
            "sinks": Weight(shape=(self.heads,), role="vector", float32=True, split=Split(axis=0)),
            **column_parallel("o_a_proj", queries // self.output_groups, grouped),
            **row_parallel("o_b_proj", grouped, self.width),
        }
        weights = prefixed(self.name, own) | norm_weights(self.q_a_norm, self.kv_norm)
        for compressor in self.compressors:
            weights |= compressor.weights
        if self.indexer:
            index_queries = self.indexer.heads * self.indexer.head_dim
            scoring = {
                "q_b_proj.weight": matrix(index_queries, self.query_rank),
                "scorer.weights_proj.weight": matrix(self.indexer.heads, self.width),
            }
            weights |= prefixed(self.indexer_name, scoring)
        return weights

    @property
    def states(self) -> dict[str, State]:
        """The compressors' states, and the window's vectors.

        The window is a ring: the token at position p is in slot p % window, and slots that were
        never written hold zeros.
        """
        ring = State(shape=(self.window, self.head_dim), per_token=False, export="shared_window")
        states = {"window": ring}
        for compressor in self.compressors:
            states |= compressor.states
        return states

    def sharded(self, tp_size: int) -> "CompressedAttention":
        return replace(
            self,
            heads=per_rank(self.heads, tp_size, "query heads"),
            output_groups=per_rank(self.output_groups, tp_size, "output groups"),
        )
