"""Rotary position settings, reduced to the frequencies that both engines turn by."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import ArchitectureError


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, one for each pair of turned dimensions
    gain: float = 1.0  # on the turned dimensions of queries and keys
    stretched_positions: int = 0  # the context that YaRN reaches

    @staticmethod
    def from_config(config: Mapping[str, Any], head_dim: int, partial: float) -> "Rope":
        own = config.get("rope_scaling") or config.get("rope_parameters") or {}
        settings = {**config, **(config.get("rope_parameters") or {}), **own}
        dims = int(head_dim * settings.get("partial_rotary_factor", partial))
        base = float(settings.get("rope_theta", 10000.0))
        plain = [base ** (-n / dims) for n in range(0, dims, 2)]
        kind = own.get("rope_type") or own.get("type") or "default"
        if kind in ("default", "mrope"):  # on text, the three axes of M-RoPE agree
            return Rope(tuple(plain))
        if kind not in ("linear", "llama3", "yarn"):
            raise ArchitectureError(f"the RoPE type {kind!r} is not supported")
        factor = float(settings["factor"])
        trained = settings.get(
            "original_max_position_embeddings", config["max_position_embeddings"]
        )
        gain, reach = 1.0, 0
        # Each scheme slows each frequency by its own share of the factor.
        if kind == "linear":
            shares = [1.0] * len(plain)
        elif kind == "llama3":
            low, high = settings["low_freq_factor"], settings["high_freq_factor"]
            shares = [1 - _ramp(trained * f / math.tau, low, high) for f in plain]
        else:
            low, high = (
                dims * math.log(trained / (turns * math.tau)) / (2 * math.log(base))
                for turns in (settings.get("beta_fast") or 32, settings.get("beta_slow") or 1)
            )
            if settings.get("truncate", True):
                low, high = math.floor(low), math.ceil(high)
            shares = [_ramp(n, max(low, 0), min(high, dims - 1)) for n in range(len(plain))]
            gain = settings.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
            reach = int(trained * factor)
        slowed = (f * (1 - share + share / factor) for f, share in zip(plain, shares, strict=True))
        return Rope(tuple(slowed), gain, reach)


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / max(high - low, 1e-3), 0.0), 1.0)
