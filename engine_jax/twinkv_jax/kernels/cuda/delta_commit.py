"""Advances a gated delta layer's state in place, over the tokens kept of a `delta_decode` pass."""

from typing import Any

import jax
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...cache.pool import LayerState
from ..xla.delta_gates import Updates
from .delta_layouts import COMPILER_PARAMS, HEAD, KEY, MATRIX, VALUE, HeadRegisters, head_slice
from .mosaic import interpreter


def commit(
    state: LayerState,
    conv_inputs: Array,
    updates: Updates,
    lanes: Array,
    counts: Array,
    *,
    interpret: bool,
) -> LayerState:
    """Advance each row's lane over its first `counts [B]` tokens. A block takes one head."""
    rows, _, heads = updates.decays.shape
    key_heads = updates.keys.shape[-1] // HEAD
    group = heads // key_heads
    registers = HeadRegisters(interpret)
    matrices = jax.new_ref(state["matrix"], memory_space=plgpu.GMEM)
    lane_inputs = jax.new_ref(state["conv_inputs"], memory_space=plgpu.GMEM)

    def commit_head(
        lanes: Any, counts: Any, conv_inputs: Any, keys: Any, values: Any, decays: Any
    ) -> None:
        row, head = lax.axis_index("row"), lax.axis_index("head")
        key_head = lax.div(head, group)
        lane, count = lanes[row], counts[row]

        def token(t: Array, matrix: Array) -> Any:
            key = registers.load(keys.at[row, t, head_slice(key_head)], KEY)
            value = registers.load(values.at[row, t, head_slice(head)], VALUE)
            return matrix * decays[row, t, head] + registers.outer(key, value)

        def keep_latest(channels: Any) -> None:
            latest = conv_inputs.at[row, pl.ds(count, lane_inputs.shape[1]), channels]
            registers.copy(latest, lane_inputs.at[lane, :, channels])

        @pl.when(lane < matrices.shape[0])
        def _advance() -> None:
            matrix = registers.load(matrices.at[lane, head], MATRIX)
            keep_latest(head_slice(2 * key_heads + head))

            @pl.when(lax.rem(head, group) == 0)
            def _keep_queries_and_keys() -> None:
                keep_latest(head_slice(key_head))
                keep_latest(head_slice(key_heads + key_head))

            matrices[lane, head] = lax.fori_loop(0, count, token, matrix)

    # `plgpu.kernel` cannot write to a reference in the oldest JAX.
    kernel = pl.kernel(
        commit_head,
        out_type=(),
        mesh=plgpu.Mesh(grid=(rows, heads), grid_names=("row", "head")),
        compiler_params=COMPILER_PARAMS,
        interpret=interpreter(interpret),
    )
    with jax.named_scope("delta_commit"):
        kernel(lanes, counts, conv_inputs, *updates)
    return {"matrix": jax.freeze(matrices), "conv_inputs": jax.freeze(lane_inputs)}
