"""Where lopt keeps what it can fetch or compute again, and JAX's compilation cache within it.

JAX is imported only by the function that needs it, so that finding the folder stays quick.
"""

import glob
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

_COMPILED_BYTES = 500_000_000
_UNREADABLE = "Error reading persistent compilation cache entry for '(.+?)'"


def cache_dir() -> Path:
    """`LOPT_CACHE_DIR` if it is set, or else the platform's cache folder for lopt."""
    return Path(os.environ.get("LOPT_CACHE_DIR") or platformdirs.user_cache_dir("lopt"))


def cache_compiled_programs() -> None:
    """Turns on JAX's compilation cache, with its bound on size, unless the user has their own."""
    import jax

    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = cache_dir() / "compiled"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
        jax.config.update("jax_compilation_cache_max_size", _COMPILED_BYTES)
    # JAX stores nothing more once one entry lacks the file with its time of use, as it does if its
    # writer was killed or had no bound. An empty file makes that entry the first to go.
    with suppress(OSError):
        for entry in folder.glob("*-cache"):
            _time_of_use(entry).touch()
    _replace_unreadable_entries(folder)


def _replace_unreadable_entries(folder: Path) -> None:
    """JAX warns of an entry that it cannot read and compiles afresh, but never writes over it.

    Removing it at the warning lets that compilation take its place. The warning names only the
    function, so the other entries of that name go too.
    """
    show = warnings.showwarning

    def remove_or_show(message: Warning | str, *details: Any, **more: Any) -> None:
        if unreadable := re.match(_UNREADABLE, str(message)):
            with suppress(OSError):
                for entry in folder.glob(f"{glob.escape(unreadable[1])}-*-cache"):
                    entry.unlink()
                    _time_of_use(entry).unlink()
                return
        show(message, *details, **more)

    warnings.filterwarnings("always", _UNREADABLE)
    warnings.showwarning = remove_or_show


def _time_of_use(entry: Path) -> Path:
    return entry.with_name(f"{entry.name.removesuffix('-cache')}-atime")
