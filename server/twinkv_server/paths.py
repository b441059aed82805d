"""Where twinkv writes."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """`$TWINKV_CACHE_DIR`, or else `twinkv` in the user's cache folder."""
    chosen = os.environ.get("TWINKV_CACHE_DIR")
    if chosen:
        return Path(chosen).expanduser()
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(user_cache, "twinkv").expanduser()
