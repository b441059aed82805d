"""A decode step or a draft check as one program, from its tokens to its samples.

It is queued before the masks are known, and before it is known which chained rows are void. So its
samples are only proposed, and it returns the logits, from which a masked row is sampled again.
"""

from typing import NamedTuple

from jax import Array

from twinkv_common.model.spec import ModelSpec

from ..cache.pool import LayerState
from ..kernels import Kernels
from ..mesh import program
from ..weights.loader import Weights
from . import decoder, mtp, sampler
from .batch import Batch, Shape
from .groups import LayerGroup
from .mixers import Pending
from .per_layer_inputs import embed_layers


class States(NamedTuple):
    layers: list[LayerState]
    mtp: LayerState


class Outputs(NamedTuple):
    batch: Batch
    pending: list[Pending | None]  # for each layer
    pending_mtp: mtp.Followed | None
    logits: Array  # [B, T, vocab]
    proposed: Array  # [T, B]


@program(donate="states")
def decode(
    weights: Weights,
    states: States,
    sampler_state: sampler.SamplerState,
    packed: Array,
    orders: Array,
    *,
    spec: ModelSpec,
    kernels: Kernels,
    shape: Shape,
    tentative: bool,
) -> tuple[States, Outputs]:
    ends = weights.ends
    x, batch = decoder.embed(
        ends.embedding, sampler_state.last_tokens, packed, spec=spec, kernels=kernels, shape=shape
    )
    layer_inputs = []
    if spec.layer_embeddings:
        layer_inputs = embed_layers(
            ends.outer, [x], [batch], spec=spec.layer_embeddings, kernels=kernels
        )
    [x], layer_states, pending = decoder.run_layers(
        weights.layers,
        states.layers,
        [x],
        [batch],
        decoder.Context(layer_inputs),
        group=LayerGroup.of(spec.layers, 0, len(spec.layers)),
        kernels=kernels,
        tentative=(tentative,),
    )
    mtp_state, pending_mtp = states.mtp, None
    if spec.mtp:
        mtp_state, pending_mtp = mtp.follow(
            ends, weights.mtp, mtp_state, x, batch, spec=spec, kernels=kernels, tentative=tentative
        )
    logits = decoder.logits(ends, x, spec=spec, kernels=kernels)
    outputs = Outputs(
        batch=batch,
        pending=[layer_pending for [layer_pending] in pending],
        pending_mtp=pending_mtp,
        logits=logits,
        proposed=sampler.propose(sampler_state, logits, orders),
    )
    return States(layer_states, mtp_state), outputs
