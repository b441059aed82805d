"""Drives the engine's real step over weights that are only shapes, and records what it queues."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from twinkv_common.model.spec import ModelSpec
from twinkv_jax.mesh import Mesh, Program
from twinkv_jax.weights.loader import Weights
from twinkv_jax.weights.packed import pack

from .target import abstract


class Call(NamedTuple):
    program: Program[Any]
    arrays: tuple[Any, ...]
    static: dict[str, Any]

    @property
    def signature(self) -> Hashable:
        """Calls with the same signature share a compiled program."""
        leaves, structure = jax.tree.flatten(self.arrays)
        return self.program, structure, tuple(leaves), tuple(self.static.items())


class RecordingMesh(Mesh):
    """One device that runs nothing."""

    def __init__(self) -> None:
        super().__init__(tp_size=1)
        self.calls: list[Call] = []
        self.waits: set[int] = set()  # for each wait, how many calls came before it

    def forget(self) -> None:
        self.calls = []
        self.waits = set()

    def run(self, program: Program[Any], *arrays: Any, **static: Any) -> Any:
        arrays = jax.tree.map(_abstract, arrays)
        self.calls.append(Call(program, arrays, static))
        return program.jitted.eval_shape(*arrays, **static)  # type: ignore[no-untyped-call]

    def replicate(self, array: np.ndarray) -> Any:
        return _abstract(array)

    def first(self, array: Any) -> Any:
        return _BoundForHost(self, array)


class _BoundForHost:
    """Reading it is a wait for the device, and gives zeros."""

    def __init__(self, mesh: RecordingMesh, array: Any) -> None:
        self._mesh = mesh
        self._zeros = np.zeros(array.shape, array.dtype)

    def __array__(self, *arguments: object, **options: object) -> np.ndarray:
        self._mesh.waits.add(len(self._mesh.calls))
        return self._zeros

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def copy_to_host_async(self) -> None:
        pass


def abstract_weights(spec: ModelSpec) -> Weights:
    tensors: dict[str, Any] = {}
    for name, weight in spec.weights.items():
        dtype = jnp.bfloat16 if weight.role == "matrix" else jnp.float32
        tensors[name] = abstract(weight.shape, dtype)
        if name in spec.packings:
            tensors[name] = pack.eval_shape(tensors[name], spec.packings[name])  # type: ignore[no-untyped-call]
    return Weights.arrange(spec, tensors)


def _abstract(array: Any) -> Any:
    return abstract(array.shape, array.dtype)
