"""The table of formats in which a matrix may be packed."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Format:
    """A way to store a matrix in few bits, in groups of weights that share a scale."""

    name: str  # for messages
    # A config's quantisation settings name the format by these two. MLX gives no method.
    quant_method: str | None
    mode: str | None
    parts: tuple[str, ...]  # the tensors of one matrix, by the ends of their names
    bits: tuple[int, ...]  # the widths of a weight that are read
    groups: tuple[int, ...]  # the sizes of a group that are read
    values_per_group: int  # scales and biases, in the model's type


# MLX's own, where `weight = scale * integer + bias`, and the integers fill 32-bit words.
AFFINE = Format(
    name="MLX affine",
    quant_method=None,
    mode="affine",
    parts=("weight", "scales", "biases"),
    bits=(4, 8),
    groups=(32, 64, 128),
    values_per_group=2,
)

FORMATS = (AFFINE,)
