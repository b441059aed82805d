"""Hyper-connections: several residual streams, which each part of a layer reads and writes.

Every stream starts as the token's embedding. A token's streams lie end to end in one vector of
`streams * width`. All gates are computed in float32 from `projected = fn @ rms_norm(that vector)`,
where the norm has no weight.
"""

from dataclasses import dataclass

from ..support import Kind
from ..tensors import Weight


@dataclass(frozen=True, kw_only=True)
class HyperConnection:
    """Takes the place of the residual connection around one part of a layer.

    `projected` and `base` are cut into three, of sizes n, n and n * n for n streams. With
    `z[k] = projected[k] * scale[k] + base[k]`:

        pre = sigmoid(z[0]) + eps
        post = 2 * sigmoid(z[1])
        comb = sinkhorn(softmax(z[2] as n rows) + eps)
        y = part(sum(pre[i] * x[i] for i))
        x[j] = post[j] * y + sum(comb[i, j] * x[i] for i)

    A round of Sinkhorn's method divides each row, and then each column, by its sum plus `eps`.
    In the first round the softmax stands for the rows' division.
    """

    name: str
    width: int  # of one stream
    streams: int
    rounds: int
    eps: float
    norm_eps: float

    @property
    def kind(self) -> Kind:
        return Kind.HYPER_CONNECTIONS

    @property
    def weights(self) -> dict[str, Weight]:
        gates = (2 + self.streams) * self.streams
        return {
            f"{self.name}.fn": _float32(gates, self.streams * self.width),
            f"{self.name}.base": _float32(gates),
            f"{self.name}.scale": _float32(3),
        }


@dataclass(frozen=True, kw_only=True)
class HyperHead:
    """Sums the streams before a final norm, each by `sigmoid(projected * scale + base) + eps`."""

    name: str = "hc_head"
    width: int  # of one stream
    streams: int
    eps: float
    norm_eps: float

    @property
    def weights(self) -> dict[str, Weight]:
        return {
            f"{self.name}.hc_fn": _float32(self.streams, self.streams * self.width),
            f"{self.name}.hc_base": _float32(self.streams),
            f"{self.name}.hc_scale": _float32(1),
        }


def _float32(*shape: int) -> Weight:
    return Weight(shape=shape, role="matrix" if len(shape) > 1 else "vector", float32=True)
