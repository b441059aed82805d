"""Reads a config's values by type. A wrong one raises a `ValueError` that names its key."""

import math
from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]


def flag(config: Config, key: str, default: bool = False) -> bool:
    """Python would take "false", in quotes, for true."""
    value = config.get(key)
    if value is None:
        return default
    if value not in (True, False):
        raise ValueError(f"{key} is {value!r}, not true or false without quotes")
    return bool(value)


def number(config: Config, key: str, default: float | None = None) -> float:
    """A positive number, which the config must have unless there is a default."""
    value = config[key] if default is None else config.get(key, default)
    try:
        result = float(value)
    except (TypeError, ValueError):
        result = math.nan
    if not 0 < result < math.inf:
        raise ValueError(f"{key} is {value!r}, not a positive number")
    return result


def dictionary(config: Config, key: str) -> Config:
    """It is empty if the config has none."""
    value = config.get(key) or {}
    if not isinstance(value, Mapping):
        raise ValueError(f"{key} is {value!r}, not a dictionary")
    return value
