"""What the kernels for Hopper share. They are written in Pallas, for its Mosaic GPU backend."""

from typing import Any, NamedTuple

from jax import Array


class Comparison(NamedTuple):
    """One result of a kernel's trial at start-up, and the plain reference's."""

    ours: Array
    expected: Array
    tolerance: float  # absolute


def interpreter(interpret: bool) -> Any:
    """A kernel's `interpret` argument. The interpreter runs it on a CPU, for tests."""
    if not interpret:
        return None
    # The oldest JAX that twinkv supports does not export it.
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams()
