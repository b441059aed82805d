"""Makes parsed JSON safe to walk and to encode."""

import math
import re
from typing import Any

from twinkv_common.errors import RequestError

from .limits import MAX_DEPTH

_SURROGATE = re.compile("[\ud800-\udfff]")


def repaired(value: Any, depth: int = MAX_DEPTH) -> Any:
    """JavaScript clients cut strings in the middle of an emoji, and then replay them for ever."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, float) and not math.isfinite(value):
        raise RequestError("the body holds a number that is not finite")
    if not depth:
        raise RequestError(f"the body nests more than {MAX_DEPTH} levels deep")
    if isinstance(value, dict):
        return {repaired(key): repaired(item, depth - 1) for key, item in value.items()}
    return [repaired(item, depth - 1) for item in value] if isinstance(value, list) else value
