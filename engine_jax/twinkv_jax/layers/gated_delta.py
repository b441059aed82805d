"""Linear attention by the gated delta rule. Each lane keeps a matrix and a few recent inputs."""

from typing import NamedTuple

from jax import Array

from twinkv_common.model.layers import GatedDelta

from ..cache.pool import LayerState, read_lanes, write_lanes
from ..kernels import Kernels
from ..kernels.xla import delta_gates
from ..kernels.xla.delta import DeltaInputs
from ..kernels.xla.delta_gates import GateWeights, Updates
from ..kernels.xla.delta_gates import Projected as Projected
from ..weights.joined import DELTA_GATES, DELTA_INPUTS
from ..weights.packed import Tensors
from .batch import Batch
from .linear import linear, linears


class Pending(NamedTuple):
    """All that it takes to advance the state over a step's tokens."""

    conv_inputs: Array  # [B, kernel - 1 + T, conv_width]: the lane's and then the step's, as bits
    rule: DeltaInputs | Updates  # Hopper's decode kernel leaves the latter


def project(spec: GatedDelta, kernels: Kernels, weights: Tensors, x: Array) -> Projected:
    qkv, z = linears(kernels, weights, spec.name, DELTA_INPUTS, x)
    a, b = linears(kernels, weights, spec.name, DELTA_GATES, x)
    return Projected(qkv=qkv, z=z, a=a, b=b)


def mix(
    spec: GatedDelta,
    kernels: Kernels,
    weights: Tensors,
    state: LayerState,
    projected: Projected,
    batch: Batch,
    *,
    tentative: bool,
) -> tuple[Array, LayerState, Pending | None]:
    """The input of `project_output`, the state, and what a tentative pass leaves for `commit`."""
    gates = GateWeights(
        convolution=weights[f"{spec.name}.conv1d.weight"],
        a_log=weights[f"{spec.name}.A_log"],
        dt_bias=weights[f"{spec.name}.dt_bias"],
        norm=weights[spec.norm.weight_name],
    )
    if kernels.decodes_delta(spec, tokens=batch.tokens.shape[1]):
        mixed, conv_inputs, updates = kernels.delta_decode(
            spec, gates, state, projected, batch.lanes
        )
        pending = Pending(conv_inputs, updates)
        if tentative:
            return mixed, state, pending
        return mixed, commit(kernels, state, pending, batch), None

    earlier = read_lanes(state["conv_inputs"], batch.lanes)
    conv_inputs = delta_gates.join_conv_inputs(earlier, projected)
    inputs = delta_gates.rule_inputs(spec, gates, conv_inputs, projected)
    outputs, advanced = _advance(kernels, state, conv_inputs, inputs, batch)
    mixed = delta_gates.gate_outputs(spec, gates, outputs, projected.z)
    if tentative:
        return mixed, state, Pending(conv_inputs, inputs)
    return mixed, advanced, None


def project_output(spec: GatedDelta, kernels: Kernels, weights: Tensors, mixed: Array) -> Array:
    return linear(kernels, weights, f"{spec.name}.out_proj", mixed)


def commit(kernels: Kernels, state: LayerState, pending: Pending, batch: Batch) -> LayerState:
    conv_inputs, rule = pending
    if isinstance(rule, DeltaInputs):
        _, state = _advance(kernels, state, conv_inputs, rule, batch)
        return state
    return kernels.delta_commit(state, conv_inputs, rule, batch.lanes, batch.counts)


def _advance(
    kernels: Kernels, state: LayerState, conv_inputs: Array, inputs: DeltaInputs, batch: Batch
) -> tuple[Array, LayerState]:
    """The rule's outputs, and the state after each row's real tokens."""
    outputs, matrix = kernels.delta_rule(inputs.keeping(batch.counts), state["matrix"], batch.lanes)
    lane_inputs = state["conv_inputs"]
    latest = delta_gates.latest_conv_inputs(conv_inputs, batch.counts, lane_inputs.shape[1])
    return outputs, {"matrix": matrix, "conv_inputs": write_lanes(lane_inputs, batch.lanes, latest)}
