"""`--kv-bits 8`: a model whose KV is kept in one byte a value.

A sliding window is short, so it stays in the model's type.
"""

from dataclasses import replace

from ..errors import StartupError
from .layers import Attention, Layer
from .spec import ModelSpec

_GROUPS = (64, 32)  # the first that divides a head is used


def with_packed_kv(spec: ModelSpec) -> ModelSpec:
    head = spec.mtp_head
    if head:
        head = replace(head, layer=_packed(head.layer))
    packed = replace(spec, layers=tuple(map(_packed, spec.layers)), mtp_head=head)
    if any(state.per_token for state in spec.states.values()) and not has_packed_kv(packed):
        raise StartupError(
            "--kv-bits 8 packs only full attention's KV, and this model has none: drop it"
        )
    return packed


def has_packed_kv(spec: ModelSpec) -> bool:
    return any(state.packed for state in spec.states.values())


def _packed(layer: Layer) -> Layer:
    mixer = layer.mixer
    if not isinstance(mixer, Attention) or mixer.window:
        return layer
    for group in _GROUPS:
        if mixer.head_dim % group == 0:
            return replace(layer, mixer=replace(mixer, kv_group=group))
    raise StartupError(
        f"--kv-bits 8 needs heads of a multiple of {min(_GROUPS)} channels, and this model's have"
        f" {mixer.head_dim}: drop it"
    )
