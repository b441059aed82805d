"""Runs the engine's programs on one device, or on several at once.

Every device array is then its ranks' own arrays end to end along axis 0, replicated ones too. So
any program runs unchanged on each rank, and XLA adds no communication to what the model asks for.
"""

from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from twinkv_common.model.sharding import Sharding

AXIS = "ranks"
_OWN, _WHOLE = PartitionSpec(AXIS), PartitionSpec()  # type: ignore[no-untyped-call]
F = TypeVar("F", bound=Callable[..., Any])
_POSITIONS: dict[Any, tuple[list[int], list[int]]] = {}


def program(static: str = "", donate: str = "") -> Callable[[F], F]:
    """`jax.jit`, which also notes these arguments for `Mesh.run`."""

    def compiled(function: F) -> F:
        names = list(signature(function).parameters)
        fixed, donated = ([names.index(n) for n in given.split()] for given in (static, donate))
        jitted = jax.jit(function, static_argnums=fixed, donate_argnums=donated)
        _POSITIONS[jitted] = fixed, donated
        return cast(F, jitted)

    return compiled


class Mesh:
    def __init__(self, sharding: Sharding) -> None:
        self.sharding, self.tp_size = sharding, sharding.tp_size
        self.devices = jax.devices()[: self.tp_size]
        self.placement = NamedSharding(jax.sharding.Mesh(self.devices, (AXIS,)), _OWN)

    def run(self, jitted: Callable[..., Any], *arguments: Any) -> Any:
        """NumPy arrays among the arguments go whole to every rank."""
        if self.tp_size == 1:
            return jitted(*arguments)
        return self.spread(jitted, *arguments)(*arguments)

    def spread(self, jitted: Callable[..., Any], *arguments: Any) -> Any:
        leaves = jax.tree.leaves(
            [a for n, a in enumerate(arguments) if n not in _POSITIONS[jitted][0]]
        )
        on_host = tuple(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves)
        return _spread(self.placement.mesh, jitted, on_host)

    def deal(
        self, name: str, array: np.ndarray, then: Callable[[jax.Array], Any] | None = None
    ) -> Any:
        """Each rank's part goes from the host straight to its device."""
        finish = then or (lambda placed: placed)
        if self.tp_size == 1:
            return finish(jax.device_put(array))
        parts = [
            finish(jax.device_put(self.sharding.part(name, array, rank, np.concatenate), device))
            for rank, device in enumerate(self.devices)
        ]
        return jax.tree.map(self._joined, *parts)

    def collect(self, name: str, array: jax.Array) -> np.ndarray:
        shards = sorted(array.addressable_shards, key=lambda s: self.devices.index(s.device))
        parts = [np.asarray(shard.data) for shard in shards]
        return np.asarray(self.sharding.whole(name, parts, np.concatenate))

    def first(self, array: jax.Array) -> jax.Array:
        """One rank's copy of what all have."""
        return array if self.tp_size == 1 else array.addressable_data(0)

    def _joined(self, *parts: jax.Array) -> jax.Array:
        shape = (len(parts[0]) * self.tp_size, *parts[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, self.placement, list(parts))


@cache
def _spread(mesh: Any, jitted: Callable[..., Any], on_host: tuple[bool, ...]) -> Any:
    fixed, donated = _POSITIONS[jitted]

    def on_all(*arguments: Any) -> Any:
        leaves, form = jax.tree.flatten(
            [None if n in fixed else a for n, a in enumerate(arguments)]
        )

        def on_one(*own: Any) -> Any:
            rebuilt = jax.tree.unflatten(form, own)
            return jitted(*(arguments[n] if n in fixed else a for n, a in enumerate(rebuilt)))

        specs = tuple(_WHOLE if whole else _OWN for whole in on_host)
        return jax.shard_map(on_one, mesh=mesh, in_specs=specs, out_specs=_OWN, check_vma=False)(
            *leaves
        )

    return jax.jit(on_all, static_argnums=fixed, donate_argnums=donated)
