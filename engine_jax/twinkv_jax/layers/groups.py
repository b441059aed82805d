"""How a model's layers are cut into groups, each of which runs as one program."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from twinkv_common.model.layers import Attention, Layer

_USUAL_SIZE = 4
_LONGEST_PERIOD = 8
_DISPATCHES_PER_COMPILED_LAYER = 2  # that are worth as much as one more layer to compile


@dataclass(frozen=True)
class LayerGroup:
    """Consecutive layers that run as one program. Equal groups share that program."""

    # JAX hashes a static argument at every call, which would take long for these.
    layers: tuple[Layer, ...] = field(hash=False)
    indices: slice = field(default_factory=lambda: slice(None), compare=False)
    borrowed: frozenset[int] = frozenset()  # the layers before it whose KV it reads
    # For each layer in it whose KV it reads: its index in the model, and its place in the group.
    own_sources: tuple[tuple[int, int], ...] = ()

    @staticmethod
    def of(layers: tuple[Layer, ...], start: int, stop: int) -> "LayerGroup":
        own = layers[start:stop]
        sources = sorted({source for source in map(kv_source, own) if source is not None})
        return LayerGroup(
            layers=own,
            indices=slice(start, stop),
            borrowed=frozenset(source for source in sources if source < start),
            own_sources=tuple((source, source - start) for source in sources if source >= start),
        )


def kv_source(layer: Layer) -> int | None:
    """The earlier layer whose keys and values this one reads, if it has none of its own."""
    return layer.mixer.kv_layer if isinstance(layer.mixer, Attention) else None


def cut_into_groups(layers: tuple[Layer, ...]) -> list[LayerGroup]:
    """Groups of one size, which leave few layers to compile and few programs to dispatch.

    The first group may be shorter, since the layers that break a model's pattern come first.
    """
    depth = len(layers)
    if depth <= _USUAL_SIZE:
        return [LayerGroup.of(layers, 0, depth)]
    numbers = {layer: number for number, layer in enumerate(layers)}
    pattern = tuple(numbers[layer] for layer in layers)

    def bounds(size: int) -> list[tuple[int, int]]:
        return list(pairwise([0, *range(depth % size or size, depth + 1, size)]))

    def cost(size: int) -> tuple[int, bool, int]:
        """Ties go to a size that divides the depth, and then to the largest."""
        groups = [pattern[start:stop] for start, stop in bounds(size)]
        compiled = sum(map(len, set(groups)))
        return _DISPATCHES_PER_COMPILED_LAYER * compiled + len(groups), depth % size > 0, -size

    size = min([*range(1, _USUAL_SIZE + 1), _period(pattern[depth // 2 :])], key=cost)
    return [LayerGroup.of(layers, start, stop) for start, stop in bounds(size)]


def _period(pattern: Sequence[int]) -> int:
    """After how many layers the pattern repeats, or 1 if it does not do so soon."""
    periods = range(1, min(_LONGEST_PERIOD + 1, len(pattern)))
    return next((period for period in periods if pattern[period:] == pattern[:-period]), 1)
