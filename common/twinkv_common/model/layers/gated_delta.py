"""Linear attention by the gated delta rule, which keeps a recurrent state in place of KV."""

from dataclasses import dataclass, replace

from ..support import Kind
from ..tensors import Split, State, Weight, column_parallel, per_rank, prefixed, row_parallel
from .norm import Norm


@dataclass(frozen=True, kw_only=True)
class GatedDelta:
    """Queries, keys and values pass through a short causal convolution, then the recurrence."""

    name: str = "linear_attn"
    width: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int  # the convolution's length
    norm: Norm  # on each head's output, before the gate

    @property
    def kind(self) -> Kind:
        return Kind.GATED_DELTA

    @property
    def conv_sections(self) -> tuple[int, int, int]:
        """The convolution's channels: those of the queries, the keys and the values."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim

    @property
    def conv_width(self) -> int:
        return sum(self.conv_sections)

    @property
    def weights(self) -> dict[str, Weight]:
        values = self.value_heads * self.value_dim
        by_section = Split(axis=0, sections=self.conv_sections)
        per_head = Weight(shape=(self.value_heads,), role="vector", split=Split(axis=0))
        own = {
            **column_parallel("in_proj_qkv", self.width, self.conv_width, split=by_section),
            **column_parallel("in_proj_z", self.width, values),
            **column_parallel("in_proj_a", self.width, self.value_heads),
            **column_parallel("in_proj_b", self.width, self.value_heads),
            **row_parallel("out_proj", values, self.width),
            "conv1d.weight": Weight(
                shape=(self.conv_width, 1, self.kernel), role="convolution", split=by_section
            ),
            "A_log": replace(per_head, float32=True),
            "dt_bias": per_head,
        }
        return prefixed(self.name, own) | self.norm.weights

    @property
    def states(self) -> dict[str, State]:
        matrix = State(
            shape=(self.value_heads, self.key_dim, self.value_dim),
            per_token=False,
            export="matrix",
            float32=True,
            split=Split(axis=0),
        )
        conv_inputs = State(
            shape=(self.kernel - 1, self.conv_width),
            per_token=False,
            export="window",
            split=Split(axis=1, sections=self.conv_sections),
        )
        return {"matrix": matrix, "conv_inputs": conv_inputs}

    def sharded(self, tp_size: int) -> "GatedDelta":
        return replace(
            self,
            key_heads=per_rank(self.key_heads, tp_size, "recurrent key heads"),
            value_heads=per_rank(self.value_heads, tp_size, "recurrent value heads"),
        )
