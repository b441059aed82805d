"""Rotary position settings, reduced to the frequencies that both engines rotate by."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from .config_values import dictionary, flag, number
from .options import ANY, UNSET, OptionError, Options, refuse_unimplemented

_KINDS = ("default", "mrope", "linear", "llama3", "yarn", "proportional")
# Nearly any key of a RoPE dictionary changes the rotation, so one that is not here is refused.
_KEYS: Options = {
    "rope_type": ANY,
    "type": ANY,
    "rope_theta": ANY,
    "partial_rotary_factor": ANY,
    "factor": ANY,
    "max_position_embeddings": ANY,
    "original_max_position_embeddings": ANY,
    "low_freq_factor": ANY,
    "high_freq_factor": ANY,
    "beta_fast": ANY,
    "beta_slow": ANY,
    "truncate": ANY,
    "attention_factor": ANY,
    "attn_factor": ANY,
    "mscale": ANY,
    "mscale_all_dim": ANY,
    "llama_4_scaling_beta": ANY,  # which attention applies
    "extrapolation_factor": (1,),
    "finetuned": ANY,  # which only dynamic YaRN reads
    # On text, the three axes of M-RoPE agree, however they share the frequencies.
    "mrope_section": ANY,
    "mrope_interleaved": ANY,
    "interleaved": ANY,
}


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
    # Names the rarer options in force. Saved states may have been computed without them, from the
    # same files, so the disk cache must tell the two apart.
    disk_key: str = ""

    @staticmethod
    def from_config(config: Mapping[str, Any], head_dim: int, partial: float = 1.0) -> "Rope":
        """`partial` is the share of a head that is rotated, unless the config says."""
        stated = rope_dictionary(config)
        source = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        scaling = config.get(source) or {}
        kind = scaling.get("rope_type") or scaling.get("type") or "default"
        if kind not in _KINDS:
            raise OptionError(f"{source}.rope_type", kind)
        refuse_unimplemented(stated, {key: _KEYS.get(key, UNSET) for key in stated})
        settings = {key: value for key, value in {**config, **stated}.items() if value is not None}
        rope = _of_kind(kind, settings, head_dim, settings.get("partial_rotary_factor", partial))
        if flag(config, "rope_traditional"):
            rope = replace(rope, interleaved=True).keyed("rope_traditional")
        if stated.get("llama_4_scaling_beta"):
            rope = rope.keyed("llama_4_scaling_beta")
        return rope

    def keyed(self, option: str) -> "Rope":
        return replace(self, disk_key=f"{self.disk_key} {option}".strip())


def rope_dictionary(config: Mapping[str, Any]) -> dict[str, Any]:
    """Transformers 5 writes `rope_parameters`, and earlier versions `rope_scaling`."""
    return {**dictionary(config, "rope_parameters"), **dictionary(config, "rope_scaling")}


def _of_kind(kind: str, settings: Mapping[str, Any], head_dim: int, partial: float) -> Rope:
    dims = int(head_dim * partial)
    if not 0 <= dims <= head_dim:
        raise ValueError(f"partial_rotary_factor is {partial!r}")
    base = number(settings, "rope_theta", default=10000.0)
    plain = [base ** (-n / dims) for n in range(0, dims, 2)]
    if kind == "linear":
        return Rope(_slowed(plain, number(settings, "factor"), shares=[1.0] * len(plain)))
    if kind == "llama3":
        return _llama3(plain, settings)
    if kind == "yarn":
        return _yarn(plain, settings, base=base, dims=dims)
    if kind == "proportional":
        return _proportional(settings, base=base, dims=dims, head_dim=head_dim)
    return Rope(tuple(plain))


def _proportional(settings: Mapping[str, Any], base: float, dims: int, head_dim: int) -> Rope:
    """The pairs and frequencies of a whole head, of which only the first `dims / 2` rotate."""
    factor = number(settings, "factor", default=1.0)
    rotated = [base ** (-2 * pair / head_dim) / factor for pair in range(dims // 2)]
    return Rope((*rotated, *[0.0] * (head_dim // 2 - len(rotated))))


def _llama3(plain: list[float], settings: Mapping[str, Any]) -> Rope:
    factor = number(settings, "factor")
    low = settings["low_freq_factor"]
    high = settings["high_freq_factor"]
    trained = _trained_positions(settings)
    shares = [1 - _ramp(trained * frequency / math.tau, low, high) for frequency in plain]
    return Rope(_slowed(plain, factor, shares))


def _yarn(plain: list[float], settings: Mapping[str, Any], base: float, dims: int) -> Rope:
    factor = number(settings, "factor")
    trained = _trained_positions(settings)

    def pair_with(rotations: float) -> float:
        """The index of the pair that rotates so many times over the trained context."""
        return dims * math.log(trained / (rotations * math.tau)) / (2 * math.log(base))

    low = pair_with(settings.get("beta_fast") or 32)
    high = pair_with(settings.get("beta_slow") or 1)
    if flag(settings, "truncate", default=True):
        low = math.floor(low)
        high = math.ceil(high)
    shares = [_ramp(pair, max(low, 0), min(high, dims - 1)) for pair in range(len(plain))]
    usual_gain = settings.get("attention_factor") or _magnitude(factor, 1)
    rope = Rope(
        _slowed(plain, factor, shares),
        gain=settings.get("attention_factor") or _yarn_gain(factor, settings),
        stretched_positions=int(trained * factor),
    )
    if rope.gain != usual_gain:
        return rope.keyed("mscale")
    return rope


def _yarn_gain(factor: float, settings: Mapping[str, Any]) -> float:
    """Transformers reads the two mscales only together, and mlx-lm reads each, as here.

    `attn_factor` is vLLM's. DeepSeek-R1-0528-Qwen3-8B sets it to bring the gain back to 1.
    """
    gain = _magnitude(factor, settings.get("mscale", 1))
    gain /= _magnitude(factor, settings.get("mscale_all_dim", 0))
    return gain * float(settings.get("attn_factor", 1))


def _magnitude(factor: float, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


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
