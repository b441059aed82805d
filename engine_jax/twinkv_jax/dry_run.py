"""The engine's real steps over arrays that are only shapes, to see what they would queue."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from twinkv_common.engine import Row, Sampling
from twinkv_common.model.sharding import Sharding
from twinkv_common.model.sizing import Limits
from twinkv_common.model.spec import ModelSpec

from .cache.pages import Allocation, pages_for
from .cache.pool import PAGE
from .cache.store import Cache
from .kernels import Kernels
from .mesh import Mesh, Program
from .model import Model
from .step import Stepper
from .weights.joined import join_siblings
from .weights.loader import Weights
from .weights.packed import pack


class Call(NamedTuple):
    program: Program[Any]
    arrays: tuple[Any, ...]
    static: dict[str, Any]

    @property
    def signature(self) -> Hashable:
        """Calls with the same signature share a compiled program."""
        leaves, structure = jax.tree.flatten(self.arrays)
        return self.program, structure, tuple(leaves), tuple(self.static.items())


class DryEngine:
    """One device's worth of a model, with no weights. Every sample is token 0."""

    def __init__(self, spec: ModelSpec, limits: Limits, kernels: Kernels) -> None:
        self._limits = limits
        self.mesh = _DryMesh()
        self.weights = abstract_weights(spec, limits.dtype)
        if not kernels.cpu:
            join_siblings(self.weights, self.mesh)
        model = Model(spec, self.weights, self.mesh, kernels, limits)
        cache = Cache(Sharding(spec, 1), self.mesh, limits, pages=limits.cache_tokens // PAGE)
        cache.reset()
        self.stepper = Stepper(model, cache, limits, spec.vocab)

    def start(self, lanes: int, context: int, settings: Sampling) -> None:
        """Give so many lanes a context, and room to grow as far as the limits allow."""
        pages = np.zeros(pages_for(self._limits.ctx), np.int32)
        for lane in range(lanes):
            self.stepper.start(lane, Allocation(pages, context), settings, [], [])
        self.mesh.forget()

    def step(self, rows: Sequence[Row]) -> None:
        self.stepper.launch(rows)
        self.stepper.sample({}, frozenset())
        samples = self.stepper.result()
        if any(row.drafted for row in rows):
            self.stepper.commit({row.lane: len(samples[row.lane]) for row in rows if row.drafted})


def abstract(shape: tuple[int, ...], dtype: Any, sharding: Any = None) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)  # type: ignore[no-untyped-call]


def abstract_weights(spec: ModelSpec, dtype: str) -> Weights:
    tensors: dict[str, Any] = {}
    for name, weight in spec.weights.items():
        tensors[name] = abstract(weight.shape, dtype if weight.role == "matrix" else jnp.float32)
        if name in spec.packings:
            tensors[name] = pack.eval_shape(tensors[name], spec.packings[name])  # type: ignore[no-untyped-call]
    return Weights.arrange(spec, tensors)


class _DryMesh(Mesh):
    """One device that runs nothing."""

    def __init__(self) -> None:
        super().__init__(tp_size=1)
        self.forget()

    def forget(self) -> None:
        self.calls: list[Call] = []
        self.waits: set[int] = set()  # for each wait, how many calls came before it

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

    def __init__(self, mesh: _DryMesh, array: Any) -> None:
        self._mesh = mesh
        self._zeros = np.zeros(array.shape, array.dtype)

    def __array__(self, *arguments: object, **options: object) -> np.ndarray:
        self._mesh.waits.add(len(self._mesh.calls))
        return self._zeros

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def copy_to_host_async(self) -> None:
        pass


def _abstract(array: Any) -> Any:
    return abstract(array.shape, array.dtype)
