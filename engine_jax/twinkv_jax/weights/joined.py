"""Joins matrices that multiply the same input, so that a GPU launches one product for them."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from twinkv_common.model.spec import ModelSpec

from ..mesh import Mesh, program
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


def load_tensors(spec: ModelSpec, mesh: Mesh, load: Callable[[str], Any], *, join: bool) -> Tensors:
    """Every declared tensor, with siblings joined if they are packed alike.

    Siblings are joined as soon as they are loaded, so that the next ones take their memory. Later,
    they would leave holes of gigabytes that the cache could not use.
    """
    groups = defaultdict(list)
    for name in spec.weights:
        groups[_group_of(name, spec.weights) if join else name].append(name)

    def size(group: str) -> int:
        return sum(math.prod(spec.weights[name].shape) for name in groups[group])

    tensors: Tensors = {}
    # The largest go first, while there is most memory for their copies.
    for group in sorted(groups, key=size, reverse=True):
        loaded = {name: load(name) for name in groups[group]}
        if len(loaded) > 1 and len(set(map(_form, loaded.values()))) == 1:
            loaded = {group: mesh.run(_join, [loaded[name] for name in _member_names(group)])}
        # Waiting frees these tensors' temporary copies before the next are read.
        tensors |= jax.block_until_ready(loaded)  # type: ignore[no-untyped-call]
    return tensors


def _group_of(name: str, declared: Container[str]) -> str:
    """The MTP head's matrices stay apart, since most passes need only its keys and values."""
    if name.startswith("layers.") and name.endswith(".weight"):
        module, _, member = name.removesuffix(".weight").rpartition(".")
        for members in (ATTENTION_INPUTS, DELTA_INPUTS, DELTA_GATES):
            if member in members:
                present = [each for each in members if f"{module}.{each}.weight" in declared]
                return joined_name(module, present)
    return name


def _member_names(group: str) -> list[str]:
    module, _, members = group.rpartition(".")
    return [f"{module}.{member}.weight" for member in members.split("+")]


def _form(matrix: Matrix) -> object:
    parts, structure = jax.tree.flatten(matrix)
    return structure, tuple((part.shape[1:], part.dtype) for part in parts)


@program()
def _join(matrices: list[Matrix]) -> Joined:
    matrix = jax.tree.map(lambda *parts: jnp.concatenate(parts), *matrices)
    return Joined(matrix, rows=tuple(map(row_count, matrices)))
