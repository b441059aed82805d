"""Rotary position settings, reduced to the frequencies that both engines rotate by."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import ArchitectureError


@dataclass(frozen=True)
class Rope:
    """Rotates the first `2 * len(frequencies)` dimensions of a head, and leaves the others alone.

    Among them, pair i is the dimensions i and i + len(frequencies).
    """

    frequencies: tuple[float, ...]  # radians per position, one for each pair, which may be zero
    gain: float = 1.0  # on the rotated dimensions of queries and keys
    stretched_positions: int = 0  # the context that YaRN reaches
    interleaved: bool = False  # if so, pair i is the dimensions 2i and 2i + 1
    trailing: bool = False  # if so, the last dimensions are rotated, not the first

    @staticmethod
    def from_config(config: Mapping[str, Any], head_dim: int, partial: float = 1.0) -> "Rope":
        """`partial` is the share of a head that is rotated, unless the config says."""
        parameters = config.get("rope_parameters") or {}
        scaling = config.get("rope_scaling") or parameters
        settings = {**config, **parameters, **scaling}
        dims = int(head_dim * settings.get("partial_rotary_factor", partial))
        base = float(settings.get("rope_theta", 10000.0))
        plain = [base ** (-n / dims) for n in range(0, dims, 2)]
        kind = scaling.get("rope_type") or scaling.get("type") or "default"
        if kind in ("default", "mrope"):  # on text, the three axes of M-RoPE agree
            return Rope(tuple(plain))
        if kind == "linear":
            return Rope(_slowed(plain, float(settings["factor"]), shares=[1.0] * len(plain)))
        if kind == "llama3":
            return _llama3(plain, settings)
        if kind == "yarn":
            return _yarn(plain, settings, base=base, dims=dims)
        raise ArchitectureError(f"the RoPE type {kind!r} is not supported")


def _llama3(plain: list[float], settings: Mapping[str, Any]) -> Rope:
    factor = float(settings["factor"])
    low = settings["low_freq_factor"]
    high = settings["high_freq_factor"]
    trained = _trained_positions(settings)
    shares = [1 - _ramp(trained * frequency / math.tau, low, high) for frequency in plain]
    return Rope(_slowed(plain, factor, shares))


def _yarn(plain: list[float], settings: Mapping[str, Any], base: float, dims: int) -> Rope:
    factor = float(settings["factor"])
    trained = _trained_positions(settings)

    def pair_with(rotations: float) -> float:
        """The index of the pair that rotates so many times over the trained context."""
        return dims * math.log(trained / (rotations * math.tau)) / (2 * math.log(base))

    low = pair_with(settings.get("beta_fast") or 32)
    high = pair_with(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    shares = [_ramp(pair, max(low, 0), min(high, dims - 1)) for pair in range(len(plain))]
    return Rope(
        _slowed(plain, factor, shares),
        gain=settings.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1)),
        stretched_positions=int(trained * factor),
    )


def _trained_positions(settings: Mapping[str, Any]) -> float:
    stated = settings["max_position_embeddings"]
    trained: float = settings.get("original_max_position_embeddings", stated)
    return trained


def _slowed(plain: list[float], factor: float, shares: list[float]) -> tuple[float, ...]:
    """Every scheme slows each frequency by its own share of the factor, from 0 to 1."""
    pairs = zip(plain, shares, strict=True)
    return tuple(frequency * (1 - share + share / factor) for frequency, share in pairs)


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / max(high - low, 1e-3), 0.0), 1.0)
