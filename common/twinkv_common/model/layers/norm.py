"""RMS normalisation."""

from dataclasses import dataclass

from ..tensors import UnitOffset, Weight


@dataclass(frozen=True, kw_only=True)
class Norm:
    """Scales by its weight as loaded: any unit offset is the loader's to add."""

    name: str
    size: int
    eps: float
    unit_offset: UnitOffset = "never"
    weighted: bool = True  # if not, it has no weight, and only divides by the root mean square

    @property
    def weight_name(self) -> str:
        return f"{self.name}.weight"

    @property
    def weights(self) -> dict[str, Weight]:
        if not self.weighted:
            return {}
        weight = Weight(shape=(self.size,), role="vector", unit_offset=self.unit_offset)
        return {self.weight_name: weight}


def norm_weights(*norms: Norm | None) -> dict[str, Weight]:
    """The weights of those norms that are present."""
    weights = {}
    for norm in norms:
        if norm:
            weights.update(norm.weights)
    return weights
