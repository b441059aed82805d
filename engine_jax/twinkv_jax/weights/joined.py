"""Joins matrices that multiply the same input, so that a GPU launches one product for them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from ..mesh import Mesh, program
from .loader import Weights
from .packed import Matrix, Tensors, row_count

ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj")
DELTA_INPUTS = ("in_proj_qkv", "in_proj_z")
DELTA_GATES = ("in_proj_a", "in_proj_b")  # these are seldom packed, and too small for a kernel


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Joined:
    """Several matrices, one below the other."""

    matrix: Matrix
    rows: tuple[int, ...] = field(metadata={"static": True})  # of each, on one rank


def joined_name(module: str, members: Sequence[str]) -> str:
    return f"{module}.{'+'.join(members)}"


def join_siblings(weights: Weights, mesh: Mesh) -> None:
    """Replace the siblings in each layer, if they are packed alike.

    The MTP head's stay apart, since most passes need only its keys and values.
    """
    for tensors in weights.layers:
        for members in (ATTENTION_INPUTS, DELTA_INPUTS, DELTA_GATES):
            suffix = f".{members[0]}.weight"
            for module in [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]:
                _join_members(tensors, module, members, mesh)


def _join_members(tensors: Tensors, module: str, members: Sequence[str], mesh: Mesh) -> None:
    names = [f"{module}.{member}.weight" for member in members]
    if len({_form(tensors[name]) for name in names}) > 1:
        return
    joined = mesh.run(_join, [tensors.pop(name) for name in names])
    # Waiting frees the members before the next layer's are copied.
    tensors[joined_name(module, members)] = jax.block_until_ready(joined)  # type: ignore[no-untyped-call]


def _form(matrix: Matrix) -> object:
    parts, structure = jax.tree.flatten(matrix)
    return structure, tuple((part.shape[1:], part.dtype) for part in parts)


@program()
def _join(matrices: list[Matrix]) -> Joined:
    matrix = jax.tree.map(lambda *parts: jnp.concatenate(parts), *matrices)
    return Joined(matrix, rows=tuple(map(row_count, matrices)))
