"""Where twinkv writes."""

import os
from pathlib import Path


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "twinkv"
    return Path(os.environ.get("TWINKV_CACHE_DIR") or default).expanduser()
