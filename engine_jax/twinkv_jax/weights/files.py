"""Reads tensors from safetensors files.

The library's `safe_open` would copy each tensor once more, and leave its mapped pages resident.
"""

import jax.numpy as jnp
import numpy as np

from twinkv_common.errors import StartupError
from twinkv_common.model.stored_tensors import StoredTensor

_DTYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
    "U8": "uint8",
    "U32": "uint32",
}
_ALIGNMENT = 64  # at which XLA takes a host array with no copy


def read_tensor(stored: StoredTensor) -> np.ndarray:
    if stored.dtype not in _DTYPES:
        raise StartupError(f"{stored.name} is {stored.dtype}: use the bfloat16 original")
    nbytes = sum(piece.nbytes for piece in stored.pieces)
    padded = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -padded.ctypes.data % _ALIGNMENT
    buffer = padded[start : start + nbytes]
    for piece, part in zip(stored.pieces, np.split(buffer, len(stored.pieces)), strict=True):
        with piece.path.open("rb") as file:
            file.seek(piece.offset)
            file.readinto(part.data)
    tensor = buffer.view(jnp.dtype(_DTYPES[stored.dtype])).reshape(stored.shape)
    return tensor.swapaxes(-1, -2) if stored.transposed else tensor
