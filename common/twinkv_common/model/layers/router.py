"""The router, which chooses each token's experts and weights their outputs."""

from dataclasses import dataclass, replace
from typing import Literal

from ..tensors import Weight, matrix, prefixed

# "softmax_of_chosen" chooses by the logits themselves, and takes a softmax over those alone.
Scoring = Literal["softmax", "softmax_of_chosen", "sigmoid", "sqrtsoftplus"]

SCORE_EPS = 1e-20  # added to a sum of sigmoids or softpluses, which may all be zero


@dataclass(frozen=True, kw_only=True)
class Router:
    """Scores the logits of a linear layer, and chooses the experts that score highest.

    The chosen experts' scores, times `scale`, weight their outputs. Every rank has all of it.
    """

    name: str = "mlp.gate"  # of the linear layer
    scoring: Scoring = "softmax"
    renormalised: bool = False  # whether the chosen scores are first made to add up to 1
    scale: float = 1.0
    bias: bool = False  # of the linear layer
    float32: bool = False  # whether the logits are float32, from a matrix that is never packed
    # Whether `e_score_correction_bias` is added to the scores for the choice, and for that alone.
    selection_bias: bool = False
    # The size of the vocabulary, if a token's row in the table `tid2eid` makes the choice instead.
    hashed_vocab: int | None = None

    def weights(self, *, width: int, count: int, active: int) -> dict[str, Weight]:
        own = {"weight": matrix(count, width)}
        if self.float32:
            own["weight"] = replace(own["weight"], float32=True, packable=False)
        if self.bias:
            own["bias"] = Weight(shape=(count,), role="vector", float32=self.float32)
        if self.selection_bias:
            own["e_score_correction_bias"] = Weight(shape=(count,), role="vector", float32=True)
        if self.hashed_vocab:
            own["tid2eid"] = Weight(shape=(self.hashed_vocab, active), role="indices")
        return prefixed(self.name, own)
