"""The state that cannot be rewound, as a lane or a checkpoint holds it."""

from collections.abc import Mapping
from typing import NamedTuple

import mlx.core as mx

from twinkv_common.model.tensors import State, StateKey

Tensors = Mapping[StateKey, mx.array]


class FrozenState(NamedTuple):
    """Its tensors are never written in place, so a checkpoint is only a reference to it.

    Each is in the layout that its layer computes with, which may not be the declared one.
    """

    tensors: Tensors
    length: int  # how many tokens it has seen


def dtype_of(state: State, model_dtype: mx.Dtype) -> mx.Dtype:
    return mx.float32 if state.float32 else model_dtype
