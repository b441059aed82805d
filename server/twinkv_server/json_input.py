"""Parses a client's JSON into values that are safe to walk and to encode."""

import json
import math
import re
from typing import Any

from twinkv_common.errors import RequestError

from .limits import MAX_DEPTH, check_value_count

Json = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"the body nests more than {MAX_DEPTH} levels deep"


def parse_object(body: bytes) -> Json:
    check_value_count(body)
    try:
        data = json.loads(body)
    except RecursionError:
        raise RequestError(_TOO_DEEP) from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise RequestError("the body must be a JSON object")
    safe: Json = repaired(data)
    return safe


def repaired(value: Any, depth: int = MAX_DEPTH) -> Any:
    """A copy with lone surrogates replaced. It refuses NaN, infinity and nesting past `depth`.

    JavaScript clients slice strings in the middle of an emoji, and then resend them on every turn,
    so refusing a lone surrogate would end the conversation.
    """
    if isinstance(value, str):
        if value.isascii():
            return value
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, float) and not math.isfinite(value):
        raise RequestError("the body holds a number that is not finite")
    if depth == 0:
        raise RequestError(_TOO_DEEP)
    if isinstance(value, dict):
        # A long history is mostly ASCII keys and values, and a call for each would double the time.
        copy = {}
        for key, item in value.items():
            if not key.isascii():
                key = repaired(key)
            if not (isinstance(item, str) and item.isascii()):
                item = repaired(item, depth - 1)
            copy[key] = item
        return copy
    if isinstance(value, list):
        return [repaired(item, depth - 1) for item in value]
    return value
