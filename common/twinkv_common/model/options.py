"""Refuses, by name, the options of a config that the layers do not implement.

A key that neither transformers nor mlx-lm reads cannot change what a model computes, and published
configs have many such keys. So tables list the options that can, each with the values that work.
"""

import json
from collections.abc import Container, Mapping
from typing import Any

from ..errors import ArchitectureError

Options = Mapping[str, Container[Any]]


class _AnyValue:
    def __contains__(self, value: object) -> bool:
        return True


ANY: Container[Any] = _AnyValue()  # for an option that is implemented, or that cannot matter
UNSET: Container[Any] = ()  # for one that works only if it is absent or null


def refuse_unimplemented(config: Mapping[str, Any], options: Options) -> None:
    for key, accepted in options.items():
        value = config.get(key)
        if value is not None and value not in accepted:
            raise unsupported(key, value)


def unsupported(key: str, value: object) -> ArchitectureError:
    """A list or a dictionary may be long, so only its key is named."""
    if isinstance(value, list | dict):
        return ArchitectureError(f"this config's {key} is not supported")
    return ArchitectureError(f"the option {key}={json.dumps(value)} is not supported")
