"""The table of formats in which a matrix may be packed."""

from dataclasses import dataclass, replace

WHOLE_ROW = -1  # the size of a group, as GPTQ writes it, when each output has one scale
SMALLEST_GROUP = 32  # into which an engine may cut a stored group
FP8_BLOCK = 128  # the side of the square of weights that share a scale in the files
# nvfp4 experts may each have a `global_scale`, which is what this, the largest weight, stands for.
LARGEST_NVFP4 = 6 * 448


@dataclass(frozen=True, kw_only=True)
class Format:
    """A way to store a matrix in few bits, in groups of weights that share a scale."""

    name: str  # for messages
    bits: tuple[int, ...]  # the widths of a weight that are read
    groups: tuple[int, ...]  # the sizes of a group that are read
    values_per_group: int  # the scales and biases that an engine holds
    value_bytes: int | None = None  # the size of each, or None if it has the model's type
    mlx_mode: str | None = None  # MLX's name for it, if it is one of MLX's own


# In MLX's own formats a row is one stream of bits in 32-bit words, lowest bits first, so a weight
# of 3, 5 or 6 bits may straddle two words. In this one, `weight = scale * integer + bias`.
AFFINE = Format(
    name="MLX affine",
    bits=(1, 2, 3, 4, 5, 6, 8),
    groups=(32, 64, 128),
    values_per_group=2,
    mlx_mode="affine",
)

# In MLX's other three, `weight = scale * float`, where the float is an E2M1 or an E4M3. The scale
# is one byte: a power of two, or in nvfp4 an E4M3.
MXFP4 = Format(
    name="MLX mxfp4",
    bits=(4,),
    groups=(32,),
    values_per_group=1,
    value_bytes=1,
    mlx_mode="mxfp4",
)
NVFP4 = replace(MXFP4, name="MLX nvfp4", groups=(16,), mlx_mode="nvfp4")
MXFP8 = replace(MXFP4, name="MLX mxfp8", bits=(8,), mlx_mode="mxfp8")

# `weight = scale * e4m3`. An engine holds a block's scale once for each row of the block.
FP8 = Format(
    name="FP8",
    bits=(8,),
    groups=(FP8_BLOCK, WHOLE_ROW),
    values_per_group=1,
    value_bytes=4,
)
# Two cases of that which MLX holds exactly, as mxfp8. In the second it scales each product.
FP8_POWERS = replace(FP8, name="FP8 with power-of-two scales", groups=(FP8_BLOCK,))
FP8_ROWS = replace(FP8, name="FP8 scaled by row or matrix", groups=(WHOLE_ROW,))

# In the rest, `weight = scale * (integer - zero)`, and only the layouts differ. An engine holds
# them as affine, with a bias of `-scale * zero`, which is exact in float32 and not in 16 bits.
AWQ = Format(
    name="AWQ",
    bits=(4,),
    groups=(32, 64, 128, WHOLE_ROW),
    values_per_group=2,
    value_bytes=4,
)
GPTQ = replace(AWQ, name="GPTQ", bits=(4, 8))
GPTQ_V2 = replace(GPTQ, name="GPTQ v2")
COMPRESSED_TENSORS = replace(GPTQ, name="compressed-tensors")

MLX_FORMATS = (AFFINE, MXFP4, NVFP4, MXFP8)
FP8_AS_MXFP8 = (FP8_POWERS, FP8_ROWS)
FORMATS = (*MLX_FORMATS, *FP8_AS_MXFP8, FP8, AWQ, GPTQ, GPTQ_V2, COMPRESSED_TENSORS)
