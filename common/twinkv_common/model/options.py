"""Refuses, by name, the options of a config that the layers do not implement.

A key that neither transformers nor mlx-lm reads cannot change what a model computes, and published
configs have many such keys. So tables list the options that can, each with the values that work.
"""

import json
from collections.abc import Container, Mapping
from typing import Any

Options = Mapping[str, Container[Any]]


class _AnyValue:
    def __contains__(self, value: object) -> bool:
        return True


ANY: Container[Any] = _AnyValue()  # for an option that is implemented, or that cannot matter
UNSET: Container[Any] = ()  # for one that works only if it is absent or null


class OptionError(Exception):
    """The layers do not implement a value. `key` may go on into a dictionary, after a dot."""

    def __init__(self, key: str, value: object) -> None:
        if isinstance(value, list | dict):  # which may be long
            super().__init__(f"this config's {key} is not supported")
        else:
            super().__init__(f"the option {key}={json.dumps(value)} is not supported")
        self.option = key.partition(".")[0]


def refuse_unimplemented(config: Mapping[str, Any], options: Options) -> None:
    for key, accepted in options.items():
        value = config.get(key)
        if value is not None and value not in accepted:
            raise OptionError(key, value)
