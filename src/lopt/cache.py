"""Where lopt keeps what it can fetch or compute again."""

import os
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    """`LOPT_CACHE_DIR` if it is set, or else the platform's cache folder for lopt."""
    return Path(os.environ.get("LOPT_CACHE_DIR") or platformdirs.user_cache_dir("lopt"))
