"""The table of formats in which a matrix may be packed."""

from dataclasses import dataclass, replace

WHOLE_ROW = -1  # the size of a group, as GPTQ writes it, when each output has one scale
FP8_BLOCK = 128  # the side of the square of weights that share a scale in the files


@dataclass(frozen=True, kw_only=True)
class Format:
    """A way to store a matrix in few bits, in groups of weights that share a scale."""

    name: str  # for messages
    bits: tuple[int, ...]  # the widths of a weight that are read
    groups: tuple[int, ...]  # the sizes of a group that are read
    values_per_group: int  # the scales and biases that an engine holds
    float32: bool = False  # whether it holds them in float32, or in the model's type
    parts: tuple[str, ...] = ()  # the tensors of one matrix, if an engine holds them as stored


# MLX's own, where `weight = scale * integer + bias`, and the integers fill 32-bit words.
AFFINE = Format(
    name="MLX affine",
    bits=(4, 8),
    groups=(32, 64, 128),
    values_per_group=2,
    parts=("weight", "scales", "biases"),
)

# `weight = scale * e4m3`. An engine holds a block's scale once for each row of the block.
FP8 = Format(
    name="FP8",
    bits=(8,),
    groups=(FP8_BLOCK, WHOLE_ROW),
    values_per_group=1,
    float32=True,
)

# In the rest, `weight = scale * (integer - zero)`, and only the layouts differ. An engine holds
# them as affine, with a bias of `-scale * zero`, which is exact in float32 and not in 16 bits.
AWQ = Format(
    name="AWQ",
    bits=(4,),
    groups=(32, 64, 128, WHOLE_ROW),
    values_per_group=2,
    float32=True,
)
GPTQ = replace(AWQ, name="GPTQ", bits=(4, 8))
GPTQ_V2 = replace(GPTQ, name="GPTQ v2")
COMPRESSED_TENSORS = replace(GPTQ, name="compressed-tensors")

FORMATS = (AFFINE, FP8, AWQ, GPTQ, GPTQ_V2, COMPRESSED_TENSORS)
