"""What the kernels for Hopper share. They are written in Pallas, for its Mosaic GPU backend."""

import threading
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array

PROCESSORS = 132  # of an H100 SXM or an H200

_compiling = threading.Lock()  # a block's warpgroups are threads, which share one program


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

    _compile_warpgroups_once()
    return InterpretGPUParams()


def _compile_warpgroups_once() -> None:
    """The oldest JAX's interpreter compiles a kernel anew for each warpgroup of each block."""
    if jax.__version_info__ < (0, 11):
        from jax._src.pallas.mosaic.interpret import thread_map

        thread_map._run_jaxpr = _run_warpgroup


def _run_warpgroup(jaxpr: Any, consts: Any, *args: Any) -> None:
    with _compiling:
        compiled = _evaluate.trace(jaxpr, consts, *args).lower().compile()
    compiled(consts, *args)


@partial(jax.jit, static_argnums=0)
def _evaluate(jaxpr: Any, consts: Any, *args: Any) -> None:
    jax.core.eval_jaxpr(jaxpr, consts, *args)
